//! Creating executables and file trees in a scratch directory.

use std::fs;
use std::path::{Path, PathBuf};

use super::{CommandOutput, SECRET, Scratch, build_unconfined_command};

/// Copies the executable `source` to `name` in `scratch`. A subprocess writes the file: another
/// test's child could inherit a writable descriptor of this process, which would cause `ETXTBSY`.
pub fn install_program(scratch: &Scratch, source: impl AsRef<Path>, name: &str) -> PathBuf {
    let path = scratch.path(name);
    CommandOutput::capture(
        build_unconfined_command(scratch, "install").arg("-D").arg(source.as_ref()).arg(&path),
    )
    .expect_success();
    path
}

pub fn install_script(scratch: &Scratch, name: &str, contents: &str) -> PathBuf {
    install_program(scratch, scratch.write_file("script", contents).path("script"), name)
}

/// Creates the executable `name`, which runs `script` with `/bin/sh`.
pub fn install_shell_script(scratch: &Scratch, name: &str, script: &str) {
    install_script(scratch, name, &format!("#!/bin/sh\n{script}\n"));
}

/// Creates a scratch directory with `entries` in `ws/`. Each is `directory/`, `symlink -> target`,
/// `hard-link = file`, `executable*`, or the path of a file that contains [`SECRET`].
pub fn create_tree(entries: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    let resolve = |name: &str| scratch.workspace.join(name);
    for entry in entries {
        if let Some((link, target)) = entry.split_once(" -> ") {
            scratch.create_symlink(resolve(link), target);
        } else if let Some((link, file)) = entry.split_once(" = ") {
            fs::hard_link(resolve(file), resolve(link)).unwrap();
        } else if let Some(program) = entry.strip_suffix('*') {
            install_program(&scratch, "/bin/true", &format!("ws/{program}"));
        } else if entry.ends_with('/') {
            scratch.create_dir(resolve(entry));
        } else {
            scratch.write_file(resolve(entry), SECRET);
        }
    }
    scratch
}
