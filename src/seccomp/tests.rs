//! Runs the assembled filters in an interpreter.

use libc::*;
use rustix::io::Errno;

use super::bpf::{Action, FilterBuilder, arg, evaluate};
use super::syscalls::{Args, FIRST_UNKNOWN_SYSCALL, all_syscalls};
use super::{build_base_filter, build_command_filter, classify_syscall};
use crate::plan::{BrokerFeatures, SeccompConfig};

const ALLOW: u32 = SECCOMP_RET_ALLOW;
const NOTIFY: u32 = SECCOMP_RET_USER_NOTIF;

const fn fail_with(errno: i32) -> u32 {
    SECCOMP_RET_ERRNO | errno as u32
}

fn run_filter(program: &[sock_filter], number: c_long, leading_args: &[i32]) -> u32 {
    let args = std::array::from_fn(|index| leading_args.get(index).map_or(0, |&arg| arg as u64));
    evaluate(program, number as u32, args)
}

fn build_filter_for(features: BrokerFeatures) -> Vec<sock_filter> {
    build_command_filter(&SeccompConfig {
        features,
        has_namespaces: true,
        landlock_handles_truncate: true,
        allows_sigio: true,
        ..Default::default()
    })
}

#[test]
fn binary_search_finds_every_rule_and_allows_other_numbers() {
    for rule_count in [0, 1, 4, 5, 9, 200] {
        let mut builder = FilterBuilder::default();
        for index in 1..=rule_count {
            builder.add((index * 2).into(), &[], Action::Fail(Errno::from_raw_os_error(index)));
        }
        let program = builder.assemble(450);
        for number in 0..460 {
            let expected = match number {
                450.. => fail_with(ENOSYS),
                2.. if number % 2 == 0 && number / 2 <= rule_count => fail_with(number / 2),
                _ => ALLOW,
            };
            assert_eq!(run_filter(&program, number.into(), &[]), expected, "{number}");
        }
    }
}

#[test]
fn first_rule_whose_conditions_all_match_applies() {
    let mut builder = FilterBuilder::default();
    builder.add(7, &[arg(0).is(1), arg(5).bits(0xf0).is_not(0x10)], Action::Notify);
    builder.add(7, &[arg(0).has_any(0b11)], Action::Fail(Errno::PERM));
    builder.add(7, &[arg(1).high_half().is(2)], Action::Fail(Errno::BUSY));
    let program = builder.assemble(100);
    for (args, expected) in [
        ([1, 0, 0, 0, 0, 0x20], NOTIFY),
        ([1 | 1 << 32, 0, 0, 0, 0, 0], NOTIFY),
        ([1, 0, 0, 0, 0, 0x11f], fail_with(EPERM)),
        ([4, 2 << 32, 0, 0, 0, 0], fail_with(EBUSY)),
        ([4, 2, 0, 0, 0, 0], ALLOW),
    ] {
        assert_eq!(evaluate(&program, 7, args), expected, "{args:?}");
    }
}

#[test]
fn foreign_architecture_kills_the_process() {
    let mut program = build_base_filter(false, false);
    assert_eq!(run_filter(&program, SYS_getpid, &[]), ALLOW);
    // The second instruction holds the expected `AUDIT_ARCH_*` value.
    program[1].k ^= 1;
    assert_eq!(run_filter(&program, SYS_getpid, &[]), SECCOMP_RET_KILL_PROCESS);
}

#[test]
fn base_filter_refuses_only_the_dangerous_arguments() {
    let program = build_base_filter(false, false);
    for (number, refused, allowed, errno) in [
        (SYS_ioctl, [0, TIOCSTI as i32], [0, TCGETS as i32], EPERM),
        (SYS_unshare, [CLONE_NEWUSER | CLONE_FS, 0], [CLONE_FS, 0], EPERM),
        (SYS_socket, [AF_VSOCK, SOCK_STREAM], [AF_INET, SOCK_STREAM], EACCES),
        (SYS_setpriority, [1, 0], [0, 0], EPERM),
    ] {
        assert_eq!(run_filter(&program, number, &refused), fail_with(errno), "{number}");
        assert_eq!(run_filter(&program, number, &allowed), ALLOW, "{number}");
    }
    for number in [SYS_io_uring_setup, SYS_clone3, 0x4000_0000 | SYS_getpid] {
        assert_eq!(run_filter(&program, number, &[]), fail_with(ENOSYS), "{number}");
    }
}

#[test]
fn under_explain_the_broker_refuses_what_the_base_filter_defers() {
    let config = SeccompConfig { features: BrokerFeatures::all(), ..SeccompConfig::default() };
    let (base_filter, command_filter) =
        (build_base_filter(true, false), build_command_filter(&config));
    for (number, first) in [(SYS_clone, CLONE_NEWUSER), (SYS_socket, AF_VSOCK), (SYS_keyctl, 0)] {
        assert_eq!(run_filter(&base_filter, number, &[first]), ALLOW);
        assert_eq!(run_filter(&command_filter, number, &[first]), NOTIFY);
        let trapped = classify_syscall(&config, number, [first as u64, 0, 0, 0, 0, 0]).unwrap();
        assert!(matches!(trapped.syscall, super::Syscall::Restricted { .. }), "{number}");
    }
}

#[test]
fn each_feature_traps_only_the_opens_that_it_needs() {
    assert!(build_filter_for(BrokerFeatures::empty()).is_empty());
    let flag_sets = [O_PATH, O_DIRECTORY, O_RDONLY, O_WRONLY | O_CREAT | O_EXCL, O_RDWR];
    for (features, expected) in [
        (BrokerFeatures::METADATA, [ALLOW; 5]),
        (BrokerFeatures::COPY_ON_WRITE, [ALLOW, ALLOW, ALLOW, ALLOW, NOTIFY]),
        (BrokerFeatures::DENY_WRITE, [ALLOW, ALLOW, ALLOW, NOTIFY, NOTIFY]),
        (BrokerFeatures::DENY, [ALLOW, ALLOW, NOTIFY, NOTIFY, NOTIFY]),
        (BrokerFeatures::EXPLAIN, [NOTIFY; 5]),
    ] {
        let program = build_filter_for(features);
        let actual = flag_sets.map(|flags| run_filter(&program, SYS_openat, &[0, 0, flags]));
        assert_eq!(actual, expected, "{features:?}");
    }
}

#[test]
fn an_inline_broker_refuses_a_userfaultfd_for_kernel_faults() {
    let program = build_filter_for(BrokerFeatures::PROCESS_SETTINGS);
    for (flags, expected) in [(O_CLOEXEC, fail_with(EPERM)), (O_CLOEXEC | 1, ALLOW)] {
        assert_eq!(run_filter(&program, SYS_userfaultfd, &[flags]), expected);
        assert_eq!(run_filter(&program, SYS_ioctl, &[3, 0xaa00, flags]), expected);
    }
}

#[test]
fn deny_refuses_system_calls_that_the_broker_cannot_inspect() {
    let with_deny = build_filter_for(BrokerFeatures::DENY);
    let without_deny = build_filter_for(BrokerFeatures::PROCESSES);
    for number in [SYS_openat2, FIRST_UNKNOWN_SYSCALL.into()] {
        assert_eq!(run_filter(&with_deny, number, &[]), fail_with(ENOSYS));
        assert_eq!(run_filter(&without_deny, number, &[]), ALLOW);
    }
}

#[test]
fn filter_notifies_exactly_the_system_calls_that_the_broker_handles() {
    let values = [0, 1, O_RDWR, O_PATH, O_DIRECTORY, O_CREAT | O_EXCL, O_TRUNC, O_ASYNC];
    let requests = [F_SETFL, F_SETOWN, FIOASYNC as i32, 0x4008_6602];
    let values = [&values[..], &requests].concat();
    // A linear congruential generator with a fixed seed.
    let mut state = 1u64;
    let mut next_random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize
    };
    let mut notification_count = 0;
    for _ in 0..300 {
        let feature_bits = next_random() & next_random();
        let mut next_bool = || next_random() % 2 == 0;
        let config = SeccompConfig {
            features: BrokerFeatures::from_bits_truncate(feature_bits as _),
            traps_directories: next_bool(),
            has_namespaces: next_bool(),
            no_network: next_bool(),
            landlock_handles_truncate: next_bool(),
            allows_sigio: next_bool(),
            has_pidfd_getfd: next_bool(),
            traps_output_reads: next_bool(),
            ..SeccompConfig::default()
        };
        let program = build_command_filter(&config);
        assert!(program.len() <= BPF_MAXINSNS as usize);
        for &(number, _) in all_syscalls().flat_map(|entry| [entry; 8]) {
            let args: Args = [(); 6].map(|()| values[next_random() % values.len()] as u64);
            let trapped = classify_syscall(&config, number, args);
            let action = evaluate(&program, number as u32, args);
            notification_count += usize::from(action == NOTIFY);
            // A rule that fails the system call takes precedence over its traps.
            let is_refused = action & SECCOMP_RET_ACTION_FULL == SECCOMP_RET_ERRNO;
            assert!(
                is_refused || (action == NOTIFY) == trapped.is_some(),
                "system call {number} with {args:?} under {config:?}"
            );
        }
    }
    assert!(notification_count > 10_000);
}

#[test]
fn table_lists_each_system_call_once() {
    let mut numbers = std::collections::BTreeSet::new();
    for &(number, _) in all_syscalls() {
        assert!(numbers.insert(number) && number < FIRST_UNKNOWN_SYSCALL.into(), "{number}");
    }
}
