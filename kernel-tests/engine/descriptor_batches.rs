//! A job can have more descriptors than one `SCM_RIGHTS` message holds.

use std::io::{Write, pipe};
use std::os::fd::OwnedFd;

use pinfold::Guarantee;

use crate::support::{expect_stdout, for_each_sandbox};

#[test]
fn the_maximum_number_of_descriptors_is_passed_alongside_deferred_outputs() {
    for_each_sandbox(|fixture| {
        if fixture.arm.missing.contains(&Guarantee::Denies) {
            return;
        }
        let mut policy = fixture.scratch.policy();
        for index in 0..8 {
            let directory = fixture.scratch.path(format!("outside/parent-{index}"));
            std::fs::create_dir_all(&directory).unwrap();
            policy = policy.write(directory.join("output"));
        }
        let sandbox = fixture.arm.create_sandbox(policy);
        let mut command = sandbox.command("bash");
        let script = "for ((fd = 3; fd < 249; fd++)); do read -r -u $fd line; echo $line; done \
                      && echo done >../outside/parent-7/output";
        command.args(["-c", script]);
        for number in 3..249 {
            let (reader, mut writer) = pipe().unwrap();
            writeln!(writer, "{number}").unwrap();
            command.fd(number, OwnedFd::from(reader));
        }
        let expected: String = (3..249).map(|number| format!("{number}\n")).collect();
        assert_eq!(expect_stdout(command.output()).trim(), expected.trim());
        assert!(fixture.scratch.path("outside/parent-7/output").is_file());
    });
}
