//! Temporary directory trees for tests.

use std::fs;
use std::path::{Path, PathBuf};

pub const SECRET: &str = "dummy-secret";

/// A temporary directory that contains `ws/` (the workspace), `home/`, and `outside/secret`, whose
/// content is [`SECRET`]. The methods take paths relative to `root`.
pub struct Scratch {
    _temp_dir: tempfile::TempDir,
    pub root: PathBuf,
    pub workspace: PathBuf,
    pub home: PathBuf,
}

impl Scratch {
    /// Creates the directory in `/var/tmp`, because a jail replaces `/tmp` with a private one.
    pub fn new() -> Scratch {
        Scratch::new_in("/var/tmp")
    }

    pub fn new_in(parent: impl AsRef<Path>) -> Scratch {
        let temp_dir = tempfile::Builder::new().prefix("pinfold-test-").tempdir_in(parent).unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        let scratch = Scratch {
            _temp_dir: temp_dir,
            workspace: root.join("ws"),
            home: root.join("home"),
            root,
        };
        scratch.create_dir("ws").create_dir("home").write_file("outside/secret", SECRET);
        scratch
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub fn create_dir(&self, path: impl AsRef<Path>) -> &Scratch {
        fs::create_dir_all(self.path(path)).unwrap();
        self
    }

    pub fn write_file(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Scratch {
        self.create_dir(path.as_ref().parent().unwrap());
        fs::write(self.path(path), contents).unwrap();
        self
    }

    pub fn create_symlink(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> &Scratch {
        self.create_dir(path.as_ref().parent().unwrap());
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
        self
    }

    pub fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// Returns an empty policy whose anchors are `ws/` and `home/`.
    pub fn policy(&self) -> pinfold::Policy {
        pinfold::Policy::new().cwd(&self.workspace).home(&self.home)
    }
}
