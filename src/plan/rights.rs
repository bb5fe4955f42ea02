//! The translation of [`Rights`] to Landlock access masks.

use std::path::Path;

use landlock::{ABI, Access as _, AccessFs as Fs, BitFlags, Scope, make_bitflags};
use serde::{Deserialize, Serialize};

use super::{BrokerFeatures, PTS, PlanInputs, SeccompConfig};
use crate::access::Rights;
use crate::host::{Guarantee, GuaranteeTable, Mechanism};

/// The accesses that a jail's Landlock ruleset handles. It is empty if Landlock is waived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HandledAccess {
    files: u64,
    scopes: u64,
    /// The part of `files` that a grant can give.
    grantable: u64,
}

impl HandledAccess {
    pub(super) fn new(table: &GuaranteeTable, seccomp: &SeccompConfig) -> HandledAccess {
        let (mut files, mut scopes) = (Fs::from_all(ABI::from(table.abi as i32)), BitFlags::EMPTY);
        if table.has_mechanism(Guarantee::Sockets, Mechanism::Waived) {
            files.remove(Fs::ResolveUnix);
        } else if table.abi >= 6 {
            scopes |= Scope::AbstractUnixSocket;
        }
        if table.has_mechanism(Guarantee::Signals, Mechanism::Landlock) {
            scopes |= Scope::Signal;
        }
        let mut grantable = files;
        // Without `pidfd_getfd` the broker cannot perform a `bind`, so it cannot enforce a deny on
        // one.
        if seccomp.features.intersects(
            BrokerFeatures::DENY | BrokerFeatures::DENY_WRITE | BrokerFeatures::CHECKPOINT,
        ) && !seccomp.has_pidfd_getfd
        {
            grantable.remove(Fs::MakeSock);
        }
        HandledAccess { files: files.bits(), scopes: scopes.bits(), grantable: grantable.bits() }
    }

    pub(crate) fn files(&self) -> BitFlags<Fs> {
        BitFlags::from_bits_truncate(self.files)
    }

    pub(crate) fn scopes(&self) -> BitFlags<Scope> {
        BitFlags::from_bits_truncate(self.scopes)
    }

    /// The access mask of a rule that gives `rights`. Directory rights on a file are `EINVAL`.
    pub(crate) fn mask(&self, rights: Rights, is_dir: bool) -> u64 {
        let granted = rights.iter().map(|right| match right {
            Rights::READ => Fs::ReadFile | Fs::ReadDir,
            Rights::WRITE => make_bitflags!(Fs::{
                WriteFile | Truncate | Refer | RemoveDir | RemoveFile
                    | MakeDir | MakeReg | MakeSym | MakeSock | MakeFifo
            }),
            Rights::EXEC => Fs::Execute.into(),
            Rights::CONNECT => Fs::ResolveUnix.into(),
            _ => Fs::ReadFile | Fs::WriteFile | Fs::IoctlDev | Fs::ReadDir,
        });
        let granted: BitFlags<Fs> = granted.collect();
        let applicable = if is_dir { BitFlags::all() } else { Fs::from_file(ABI::V9) };
        (granted & applicable).bits() & self.grantable
    }

    /// The mask of a rule that lets a directory be listed, and nothing in it be opened.
    pub(crate) fn read_dir_mask(&self) -> u64 {
        Fs::ReadDir as u64 & self.grantable
    }
}

/// A Landlock rule on the jail's `/proc`, `/dev` or temporary directories, which the stage adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum JailLocalRule {
    /// Allows listing the directories whose mode allows it.
    Root,
    Proc,
    Dev,
    Devpts,
    Ptmx,
    Tmp(Rights),
    Shm(Rights),
}

impl JailLocalRule {
    /// The rules of a jail that sees the host's own `/proc` and `/dev`.
    pub(super) fn without_namespaces(inputs: &PlanInputs) -> Vec<JailLocalRule> {
        let has_terminals =
            inputs.effective_grants.list.iter().any(|allowance| allowance.path == Path::new(PTS));
        let proc = inputs.grants.may_read_proc().then_some(JailLocalRule::Proc);
        proc.into_iter().chain(has_terminals.then_some(JailLocalRule::Ptmx)).collect()
    }

    pub(crate) fn get_path_and_mask(self, handled: &HandledAccess) -> (&'static str, u64) {
        match self {
            JailLocalRule::Root => ("/", handled.read_dir_mask()),
            JailLocalRule::Proc => ("/proc", handled.mask(Rights::READ, true)),
            JailLocalRule::Dev => ("/dev", handled.read_dir_mask()),
            JailLocalRule::Devpts => (PTS, handled.mask(Rights::DEVICE, true)),
            JailLocalRule::Ptmx => ("/dev/ptmx", handled.mask(Rights::DEVICE, false)),
            JailLocalRule::Tmp(rights) => ("/tmp", handled.mask(rights, true)),
            JailLocalRule::Shm(rights) => ("/dev/shm", handled.mask(rights, true)),
        }
    }
}
