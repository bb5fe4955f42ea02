//! Changing to another user or group fails with `EPERM` on every arm, as it does for any process
//! without capabilities.

use crate::support::{CommandOutput, create_tree, for_each_arm};

/// Prints the result of each function for the process's own id, and then for another.
const SCRIPT: &str = "import errno, os
fd = os.open('file', os.O_RDONLY)
for own_id, function in [(os.getuid(), function) for function in [
    os.setuid, lambda id: os.setreuid(-1, id), lambda id: os.setresuid(-1, -1, id),
    lambda id: os.chown('file', id, -1), lambda id: os.fchown(fd, id, -1),
]] + [(os.getgid(), function) for function in [
    os.setgid, lambda id: os.setregid(id, -1), lambda id: os.setresgid(-1, id, -1),
    lambda id: os.lchown('file', -1, id), lambda id: os.chown('file', -1, id, dir_fd=os.open('.', 0)),
]]:
    for id in own_id, 4242:
        try: print(function(id) or 'ok', end=' ')
        except OSError as error: print(errno.errorcode[error.errno], end=' ')";

#[test]
fn only_the_commands_own_ids_can_be_set() {
    let scratch = create_tree(&["file"]);
    for_each_arm(&[], |arm| {
        let mut jail = arm.build_command(&scratch, &["--write", "."]);
        let output = CommandOutput::capture(jail.args(["python3", "-c", SCRIPT]));
        assert_eq!(output.expect_success(), "ok EPERM ".repeat(10));
    });
}
