//! Programs from the distribution's packages print the same in a jail with no grant as without one.

use crate::support::{
    CommandOutput, Scratch, assert_contains, build_unconfined_command, check_tool_installed,
    for_each_arm,
};

/// Asserts that `script` prints `expected` unconfined, and the same text on each arm.
fn compare_output(program: &str, package: &str, script: &str, expected: &str) {
    if !check_tool_installed(program, package) {
        return;
    }
    let (scratch, script) = (Scratch::new(), format!("exec 2>&1; {script}"));
    let mut shell = build_unconfined_command(&scratch, "sh");
    let unconfined = CommandOutput::capture(shell.args(["-c", &script])).expect_success();
    assert_contains(&unconfined, expected);
    for_each_arm(&[], |arm| {
        assert_eq!(arm.run_shell(&scratch, &[], &script).expect_success(), unconfined);
    });
}

#[test]
fn maven_prints_its_version() {
    compare_output("/usr/bin/mvn", "maven", "mvn -v", "Apache Maven");
}

#[test]
fn man_formats_a_page() {
    compare_output("/usr/bin/man", "man-db", "cd /usr; man ls", "list directory contents");
}

#[test]
fn lscpu_describes_the_processors() {
    compare_output("/usr/bin/lscpu", "util-linux", "lscpu -e=CPU,CORE,CACHE,ONLINE", "yes");
}

#[test]
fn the_wrapper_script_of_chromium_starts_it() {
    // The script also prints diagnostics that depend on the size of /dev/shm.
    compare_output("/usr/bin/chromium", "chromium", "chromium --version 2>/dev/null", "Chromium");
}

#[test]
fn node_reads_its_cgroup_limit() {
    compare_output(
        "/usr/bin/node",
        "nodejs",
        "node -p '`limit ${process.constrainedMemory()}`'",
        "limit",
    );
}

#[test]
fn the_jvm_reads_its_cgroup_limits() {
    let script = "java -XshowSettings:system -XX:-UsePerfData -version";
    compare_output("/usr/bin/java", "default-jdk-headless", script, "Provider: cgroup");
}
