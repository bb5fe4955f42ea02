//! A deny covers the values of a file's `user.` extended attributes.

use crate::support::{
    CommandOutput, build_unconfined_command, create_tree, for_each_broker_arm, report_skip,
};

/// Prints the value or the errno name for each path.
const SCRIPT: &str = "import errno, os
pinned = f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}'
for path, name, follow in [
    ('file', 'user.a', True), ('file', 'user.large', False), ('file', 'user.empty', True),
    ('file', 'user.absent', True), ('absent', 'user.a', True), ('link', 'user.a', False),
    ('.env', 'system.posix_acl_access', True),
    ('.env', 'user.a', True), ('.env', 'user.a', False), ('link', 'user.a', True), (pinned, 'user.a', True),
]:
    try: print(os.getxattr(path, name, follow_symlinks=follow).decode())
    except OSError as error: print(errno.errorcode[error.errno])";

#[test]
fn only_the_user_attributes_of_a_denied_file_are_unreadable() {
    let scratch = create_tree(&[".env", "file"]);
    scratch.create_symlink("ws/link", ".env");
    let large_value = "x".repeat(1000);
    for (file, name, value) in [
        (".env", "user.a", "dummy"),
        ("file", "user.a", "public"),
        ("file", "user.empty", ""),
        ("file", "user.large", &large_value),
    ] {
        let (path, flags) = (scratch.workspace.join(file), rustix::fs::XattrFlags::empty());
        if rustix::fs::setxattr(path, name, value.as_bytes(), flags)
            == Err(rustix::io::Errno::OPNOTSUPP)
        {
            return report_skip("the filesystem has no user attributes");
        }
    }
    let mut unconfined = build_unconfined_command(&scratch, "python3");
    let control = CommandOutput::capture(unconfined.args(["-c", SCRIPT])).expect_success();
    assert_eq!(control.matches("dummy").count(), 4);
    for_each_broker_arm(|arm| {
        let mut jail = arm.build_command(&scratch, &["--write", ".", "--deny", ".env"]);
        let output = CommandOutput::capture(jail.args(["python3", "-c", SCRIPT]));
        assert_eq!(output.expect_success(), control.replace("dummy", "EACCES"));
    });
}
