//! Plans computed from a policy and simulated kernel features. No jail is started.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::*;
use crate::access::Access;
use crate::host::KernelFeatures;
use crate::path::{MountTable, open_path_fd};
use crate::policy::{Net, Policy};

pub(crate) struct Fixture {
    _temp_dir: tempfile::TempDir,
    root: PathBuf,
    kernel: KernelFeatures,
}

impl Fixture {
    pub(crate) fn new() -> Fixture {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("input")).unwrap();
        fs::create_dir_all(root.join("work/config")).unwrap();
        fs::write(root.join("work/config/secret"), "dummy").unwrap();
        let kernel = KernelFeatures { landlock: Ok(9), broker: Ok(()), has_pidfd_getfd: true };
        Fixture { _temp_dir: temp_dir, root, kernel }
    }

    fn disable_broker(&mut self) {
        self.kernel.broker = Err(HostError::new("no user notification", "upgrade the kernel"));
    }

    pub(crate) fn create_plan(
        &self,
        policy: Policy,
        arm: Arm,
        waived: &[Guarantee],
    ) -> Result<Plan, HostError> {
        let grants = policy.cwd(&self.root).system(false).freeze().unwrap();
        let admitted = grants.admit().unwrap();
        let mount_table = || Ok(Arc::new(MountTable::default()));
        let (effective_grants, deny_plan) =
            plan_denies(&admitted, Vec::new(), &[], mount_table).unwrap();
        let inputs = PlanInputs {
            grants: &grants,
            effective_grants: &effective_grants,
            deny_plan: &deny_plan,
            traces: Vec::new(),
            cwd: &self.root,
            dev_null: open_path_fd(Path::new("/dev/null")).unwrap().1,
            console: None,
            libraries: &[],
            explain: false,
            limits_processes: false,
            inherits_host_file: false,
            is_root: false,
            has_file_size_limit: false,
            broker: self.kernel.broker.as_ref().copied(),
            has_pidfd_getfd: self.kernel.has_pidfd_getfd,
            allows_emulation: true,
            has_shared_files: false,
            has_checkpoint: false,
            can_create_in_root: false,
        };
        Plan::new(GuaranteeTable::new(&self.kernel, arm, waived), &inputs)
    }

    fn find_mount<'a>(&self, plan: &'a Plan, relative_path: &str) -> Option<&'a MountKind> {
        let target = self.root.join(relative_path);
        plan.mounts.iter().find(|mount| mount.target == target).map(|mount| &mount.kind)
    }
}

#[test]
fn each_grant_is_pinned_and_bound_with_its_access() {
    let fixture = Fixture::new();
    let plan =
        fixture.create_plan(Policy::new().read("input").write("work"), Arm::Native, &[]).unwrap();
    for (name, access, expected_mode) in
        [("input", Access::Read, BindMode::ReadOnly), ("work", Access::Write, BindMode::Writable)]
    {
        let Some(&MountKind::Bind { pin, mode }) = fixture.find_mount(&plan, name) else {
            panic!("{name} has no bind mount");
        };
        assert_eq!(mode, expected_mode);
        assert_eq!(plan.pins[pin].path, fixture.root.join(name));
        assert_eq!(plan.pins[pin].access, Some(access));
    }
    assert!(plan.seccomp.features.is_empty());
}

#[test]
fn network_is_isolated_by_a_namespace_or_by_seccomp() {
    let fixture = Fixture::new();
    for (arm, net, expected) in [
        (Arm::Native, Net::Off, (true, false)),
        (Arm::Landlock, Net::Off, (false, true)),
        (Arm::Native, Net::On, (false, false)),
        (Arm::Landlock, Net::On, (false, false)),
    ] {
        let plan = fixture.create_plan(Policy::new().read("input").net(net), arm, &[]).unwrap();
        let has_seccomp_rules = plan.seccomp.no_network || plan.seccomp.restricts_ip_sockets();
        assert_eq!((plan.private_network, has_seccomp_rules), expected, "{arm} {net:?}");
    }
}

#[test]
fn deny_needs_the_broker_only_if_it_overlaps_a_grant() {
    let fixture = Fixture::new();
    let get_features = |policy: Policy| {
        let policy = policy.deny("work/config/secret");
        fixture.create_plan(policy, Arm::Native, &[]).unwrap().seccomp.features
    };
    assert_eq!(get_features(Policy::new().write("input")), BrokerFeatures::empty());
    assert_eq!(get_features(Policy::new().read("work")), BrokerFeatures::DENY);
    let expected = BrokerFeatures::DENY | BrokerFeatures::DENY_WRITE;
    assert_eq!(get_features(Policy::new().write("work")), expected);
}

#[test]
fn denied_directory_is_masked_or_its_opens_are_trapped() {
    let fixture = Fixture::new();
    let create_plan = |arm| {
        fixture.create_plan(Policy::new().read("work").deny("work/config"), arm, &[]).unwrap()
    };
    let native = create_plan(Arm::Native);
    let expected = MountKind::Mask { is_dir: true, optional: true };
    assert_eq!(fixture.find_mount(&native, "work/config"), Some(&expected));
    assert!(!native.seccomp.traps_directories);
    let landlock = create_plan(Arm::Landlock);
    assert!(landlock.mounts.is_empty() && landlock.seccomp.traps_directories);
}

#[test]
fn deny_without_a_broker_is_refused_unless_waived_and_then_masked() {
    let mut fixture = Fixture::new();
    fixture.disable_broker();
    let policy = || Policy::new().write("work").deny("work/config/secret");
    let error = fixture.create_plan(policy(), Arm::Native, &[]).unwrap_err();
    assert!(error.cause.contains("`denies`"), "{error}");

    let plan = fixture.create_plan(policy(), Arm::Native, &[Guarantee::Denies]).unwrap();
    let expected = MountKind::Mask { is_dir: false, optional: false };
    assert_eq!(fixture.find_mount(&plan, "work/config/secret"), Some(&expected));
    let barriers = plan.mounts.iter().filter(|mount| mount.kind == MountKind::RenameBarrier);
    let barrier_names = Vec::from_iter(barriers.filter_map(|mount| mount.target.file_name()));
    assert_eq!(barrier_names, ["config"]);
}

#[test]
fn absent_write_grant_is_deferred_to_the_broker() {
    let mut fixture = Fixture::new();
    let policy = || Policy::new().write("work/output");
    let plan = fixture.create_plan(policy(), Arm::Native, &[]).unwrap();
    assert_eq!(plan.seccomp.features, BrokerFeatures::OUTPUTS);
    assert_eq!(plan.deferred.outputs[0].parent, fixture.root.join("work"));
    assert!(plan.pins.iter().all(|pin| pin.access.is_none()));
    fixture.disable_broker();
    let error = fixture.create_plan(policy(), Arm::Native, &[]).unwrap_err();
    assert!(error.cause.contains("work/output"), "{error}");
}
