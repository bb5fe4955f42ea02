//! One spelling for each path, so that a case-insensitive directory's entry is recorded once.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::tree::Tree;
use crate::path::{collision_key, is_case_insensitive};

/// The first known spelling of each name in a directory, by collision key.
type Names = HashMap<Vec<u8>, OsString>;

#[derive(Debug, Default)]
pub(super) struct Spellings {
    /// `None` for a case-sensitive directory.
    directories: HashMap<PathBuf, Option<Names>>,
}

impl Spellings {
    /// Spells each component as it was stored originally, or else as it was first used.
    pub(super) fn canonicalize(&mut self, tree: &mut Tree, path: &Path) -> io::Result<PathBuf> {
        // The paths in `directories` are canonical, so start at the deepest ancestor that is in it.
        let known = path.ancestors().skip(1).find(|&parent| self.directories.contains_key(parent));
        let mut canonical = PathBuf::from(known.unwrap_or("/".as_ref()));
        for name in path.strip_prefix(&canonical).unwrap_or(path) {
            if !self.directories.contains_key(&canonical) {
                self.load_directory(tree, &canonical)?;
            }
            match self.directories.get_mut(&canonical) {
                Some(Some(names)) => {
                    let key = collision_key(name.as_bytes()).into_owned();
                    canonical.push(names.entry(key).or_insert_with(|| name.into()));
                }
                _ => canonical.push(name),
            }
        }
        Ok(canonical)
    }

    fn load_directory(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        let Some(inode) = tree.find_inode(path)?.filter(|inode| inode.state.is_directory()) else {
            return Ok(());
        };
        let mut names = is_case_insensitive(&inode.handle).then(Names::default);
        if let Some(names) = &mut names {
            for child in tree.list_children(path)? {
                let name = child.path.file_name().unwrap_or_default();
                names.insert(collision_key(name.as_bytes()).into_owned(), name.into());
            }
        }
        self.directories.insert(path.into(), names);
        Ok(())
    }
}
