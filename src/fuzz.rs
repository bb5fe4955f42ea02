//! Entry points through which the fuzz targets reach private parsers.

use std::io::Write;
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::egress::fuzz::{network_settings, traffic};
use crate::plan::{BrokerFeatures, SeccompConfig};
use crate::protocol::{Channel, Job, StageEvent, StageRequest};
use crate::seccomp::{all_syscalls, build_command_filter, classify_syscall, evaluate};

/// Any bytes on the channel are an error, or a message that survives a round trip.
pub fn channel(bytes: &[u8]) {
    fn receive<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        let (local, peer) = Channel::pair().unwrap();
        UnixStream::from(peer).write_all(bytes).unwrap();
        if let Ok(Some((message, _))) = local.receive::<T>() {
            let (local, peer) = Channel::pair().unwrap();
            local.send(&message, &[]).unwrap();
            assert!(Channel::from(peer).receive::<T>().unwrap().is_some());
        }
    }
    let bytes = &bytes[..bytes.len().min(4096)];
    for frame in [bytes, &[&(bytes.len() as u32).to_le_bytes(), bytes].concat()] {
        receive::<Job>(frame);
        receive::<StageRequest>(frame);
        receive::<StageEvent>(frame);
    }
}

/// For any register values, the filter and the broker agree on whether a system call is trapped.
/// The rest of `bytes` serves as the caller's memory.
pub fn broker_arguments(bytes: &[u8]) {
    let Some((&[features, flags, syscall_index], rest)) = bytes.split_first_chunk() else { return };
    let Some((registers, memory)) = rest.split_first_chunk::<48>() else { return };
    let args = std::array::from_fn(|index| u64::from_ne_bytes(registers.as_chunks().0[index]));
    let config = SeccompConfig {
        features: BrokerFeatures::from_bits_truncate(features.into()),
        has_namespaces: flags & 1 != 0,
        landlock_handles_truncate: flags & 2 != 0,
        has_pidfd_getfd: flags & 4 != 0,
        ..SeccompConfig::default()
    };
    crate::stage::parse_memory(memory);

    let Some(&(number, _)) = all_syscalls().nth(syscall_index.into()) else { return };
    let trapped = classify_syscall(&config, number, args);
    let action = evaluate(&build_command_filter(&config), number as u32, args);
    let unexpected =
        if trapped.is_some() { libc::SECCOMP_RET_ALLOW } else { libc::SECCOMP_RET_USER_NOTIF };
    assert_ne!(action, unexpected, "system call {number} with {args:?} under {config:?}");
}
