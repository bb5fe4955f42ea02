//! The search of `PATH`, compared with that of `std::process`.

use std::io::ErrorKind;

use crate::support::{Scratch, chmod, for_each_arm, install_shell_script, is_root};

/// Creates `ws/DIRECTORY/NAME`, a script that prints `directory`.
fn create_script(scratch: &Scratch, directory: &str, name: &str, mode: u32) {
    let path = scratch.workspace.join(directory).join(name);
    install_shell_script(scratch, &format!("ws/{directory}/{name}"), &format!("echo {directory}"));
    chmod(path, mode);
}

#[test]
fn a_file_that_the_user_cannot_execute_is_skipped() {
    let scratch = Scratch::new();
    // Root may execute a file that has any execute bit.
    create_script(&scratch, "first", "tool", if is_root() { 0o644 } else { 0o655 });
    create_script(&scratch, "second", "tool", 0o755);
    create_script(&scratch, "first", "plain", 0o644);
    let path = format!("{0}/first:{0}/second", scratch.workspace.display());
    for_each_arm(&[], |arm| {
        let sandbox = arm.create_sandbox(scratch.policy().read("."));
        let output = sandbox.command("tool").env("PATH", &path).output().unwrap();
        assert_eq!(output.stdout, b"second\n");
        for (name, expected) in
            [("plain", ErrorKind::PermissionDenied), ("absent", ErrorKind::NotFound)]
        {
            let unconfined = std::process::Command::new(name).env("PATH", &path).output();
            let confined = sandbox.command(name).env("PATH", &path).output();
            assert_eq!(
                [unconfined.unwrap_err().kind(), confined.unwrap_err().kind()],
                [expected; 2]
            );
        }
    });
}

#[test]
fn without_path_in_the_environment_only_the_default_directories_are_searched() {
    let scratch = Scratch::new();
    create_script(&scratch, "bin", "tool", 0o755);
    for_each_arm(&[], |arm| {
        let sandbox = arm.create_sandbox(scratch.policy().read(".").env("PATH=${cwd}/bin"));
        assert_eq!(sandbox.command("tool").output().unwrap().stdout, b"bin\n");
        let results = [
            sandbox.command("tool").env_clear().output(),
            sandbox.command("tool").env_remove("PATH").output(),
        ];
        assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::NotFound; 2]);
        assert!(sandbox.command("true").env_clear().status().unwrap().success());
    });
}
