//! Filesystem ioctls and system calls that neither Landlock nor the broker can check.

use crate::support::{
    AvailableArm, TYPICAL_DENY_FLAGS, build_jailed_probe, build_unconfined_probe, cap_landlock_abi,
    create_tree, for_each_arm, for_each_broker_arm, get_call_results,
};

/// Issues each request on a pipe, which implements none: `ENOTTY` means that it passed the filter.
fn assert_requests_are_refused(arm: &AvailableArm, flags: &str, requests: &[u32]) {
    let scratch = create_tree(&[]);
    let calls: Vec<_> = requests.iter().map(|code| format!("SYS_ioctl 1 {code:#x} 0")).collect();
    assert_eq!(
        get_call_results(build_unconfined_probe(&scratch), &calls),
        vec!["ENOTTY"; calls.len()]
    );
    assert_eq!(
        get_call_results(build_jailed_probe(arm, &scratch, flags), &calls),
        vec!["EPERM"; calls.len()]
    );
}

#[test]
fn subvolume_and_encryption_key_ioctls_are_refused() {
    let requests = [0x5000_940e, 0xc0c8_9425, 0x4030_bc1d, 0x4030_bc1e, 0xc050_6617, 0xc040_6618];
    for_each_arm(&[], |arm| assert_requests_are_refused(arm, "--write .", &requests));
}

#[test]
fn attribute_ioctls_are_refused_under_a_deny() {
    let requests = [0x6609, 0x4004_f50d, 0x8008_f512, 0x4008_8302, 0x4028_9705, 0x8008_bc40];
    for_each_broker_arm(|arm| assert_requests_are_refused(arm, TYPICAL_DENY_FLAGS, &requests));
}

/// The broker resolves absolute paths from its own root, so it would bypass the caller's new one.
#[test]
fn fchroot_is_refused_while_the_broker_resolves_paths() {
    let scratch = create_tree(&[]);
    let calls = ["SYS_fchroot -1 0"];
    // A kernel that has the system call rejects the descriptor.
    let control = get_call_results(build_unconfined_probe(&scratch), &calls);
    assert!(control == ["EBADF"] || control == ["ENOSYS"], "{control:?}");
    for_each_broker_arm(|arm| {
        assert_eq!(
            get_call_results(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS), &calls),
            ["ENOSYS"]
        );
        // Below ABI 9 the broker performs `connect`, with no deny in the policy.
        assert_eq!(
            get_call_results(
                cap_landlock_abi(build_jailed_probe(arm, &scratch, "--write ."), 8),
                &calls
            ),
            ["ENOSYS"]
        );
    });
}
