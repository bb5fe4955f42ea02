//! The command line of a stage or a mounter, which carries the protocol version.

use std::ffi::OsString;
use std::os::fd::RawFd;

use rustix::process::{Gid, Uid};

use super::StageConfig;
use crate::host::STAGE_FLAG;

/// The engine and the stage must have the same version, since messages are not self-describing.
/// Increment the suffix when a message changes between releases.
pub(crate) const PROTOCOL_VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+protocol.16");
/// Follows [`STAGE_FLAG`] and the version, in place of a [`StageConfig`].
const MOUNTER_ROLE: &str = "mounter";

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum HelperRole {
    Stage(StageConfig),
    Mounter,
}

pub(crate) fn format_stage_args(
    config: StageConfig,
    channel_fd: RawFd,
) -> impl Iterator<Item = OsString> {
    let StageConfig { arm, private_network, defers_restrictions, uid, gid } = config;
    let (uid, gid) = (uid.as_raw(), gid.as_raw());
    let args: [&dyn ToString; 8] = [
        &STAGE_FLAG,
        &PROTOCOL_VERSION,
        &arm,
        &private_network,
        &defers_restrictions,
        &uid,
        &gid,
        &channel_fd,
    ];
    args.map(|arg| arg.to_string().into()).into_iter()
}

pub(crate) fn format_mounter_args(channel_fd: RawFd) -> impl Iterator<Item = OsString> {
    let args = [STAGE_FLAG, PROTOCOL_VERSION, MOUNTER_ROLE, &channel_fd.to_string()];
    args.map(OsString::from).into_iter()
}

/// Parses the arguments after [`STAGE_FLAG`] into a role and the channel's descriptor. Returns
/// `None` if they are malformed, or have another protocol version.
pub(crate) fn parse_helper_args(args: &[String]) -> Option<(HelperRole, RawFd)> {
    let [version, role_args @ .., channel_fd] = args else { return None };
    let parse_id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    let role = match role_args {
        _ if version != PROTOCOL_VERSION => return None,
        [role] if role == MOUNTER_ROLE => HelperRole::Mounter,
        [arm, private_network, defers_restrictions, uid, gid] => HelperRole::Stage(StageConfig {
            arm: arm.parse().ok().filter(|&arm| super::is_arm_built(arm))?,
            private_network: private_network.parse().ok()?,
            defers_restrictions: defers_restrictions.parse().ok()?,
            uid: Uid::from_raw(parse_id(uid)?),
            gid: Gid::from_raw(parse_id(gid)?),
        }),
        _ => return None,
    };
    Some((role, channel_fd.parse().ok().filter(|&fd| fd > 2)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Arm;

    fn skip_flag(args: impl Iterator<Item = OsString>) -> Vec<String> {
        args.skip(1).map(|arg| arg.into_string().unwrap()).collect()
    }

    #[test]
    fn arguments_round_trip_only_with_the_same_version() {
        let (uid, gid) = (Uid::from_raw(10), Gid::from_raw(20));
        let config = StageConfig {
            arm: Arm::Landlock,
            private_network: false,
            defers_restrictions: true,
            uid,
            gid,
        };
        for (mut args, role) in [
            (skip_flag(format_stage_args(config, 5)), HelperRole::Stage(config)),
            (skip_flag(format_mounter_args(5)), HelperRole::Mounter),
        ] {
            assert_eq!(parse_helper_args(&args), Some((role, 5)));
            args[0] = env!("CARGO_PKG_VERSION").into();
            assert_eq!(parse_helper_args(&args), None);
        }
    }
}
