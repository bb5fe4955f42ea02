//! Sets of denies that differ in size, and the files that they name.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

pub const ONE_DENY: &str = "1 deny";
pub const MANY_DENIES: &str = "10,000 denies";
pub const MANY_SYMLINKS: &str = "1,500 matched symlinks";

/// Creates the files in `root`, and returns each set's name and its denies, relative to `root`.
pub fn create_deny_sets(root: &Path) -> Result<[(&'static str, Vec<String>); 3]> {
    fs::write(root.join(".env"), "TOKEN=dummy\n")?;
    let paths: Vec<_> =
        (0..10_000).map(|index| format!("keys/d{}/key{index}", index / 100)).collect();
    // Half of the denied paths exist.
    for path in paths.iter().step_by(2).map(|path| root.join(path)) {
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, "dummy")?;
    }
    for (index, target) in paths.iter().take(1500).enumerate() {
        let directory = root.join(format!("packages/p{index}"));
        fs::create_dir_all(&directory)?;
        symlink(format!("../../{target}"), directory.join(".env"))?;
    }
    Ok([
        (ONE_DENY, vec![".env".into()]),
        (MANY_DENIES, paths),
        (MANY_SYMLINKS, vec!["**/.env".into()]),
    ])
}
