//! Reports what a dispatch would do, without running a command.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::access::Access;
use crate::dispatch::{DispatchConfig, DispatchInputs, require_working_arm, try_each_arm};
use crate::error::Result;
use crate::escape::printable;
use crate::hint::Syntax;
use crate::journal::Begin;
use crate::lossless;
use crate::plan::{BindMode, Mount, MountKind, Plan};
use crate::policy::{Net, Profile, Source};
use crate::regate::{Notice, admit_for_check, lint_grants};

/// A policy's warnings and plan. `Display` prints the plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The fields that the journal's `run.begin` event would have.
    #[serde(flatten)]
    pub begin: Begin,
    /// The network mode.
    #[serde(skip)]
    pub net: Net,
    /// Each `allow-host`, `deny-host` and `publish` in effect, with its key.
    pub network_rules: Vec<String>,
    /// The profiles in use. [`Profile::source`] is the text of each.
    pub profiles: Vec<Profile>,
    /// The grants that would be pinned.
    pub grants: Vec<PlannedGrant>,
    /// The key and path of each deny, the user's first, and then of each exception.
    #[serde(skip)]
    pub denies: Vec<String>,
    /// The indices in `denies` of those that the user did not write.
    #[serde(skip)]
    implied_range: Range<usize>,
    /// The granted ancestors of denied paths, if Landlock enforces the denies. An entry that the
    /// host adds to one of them during a run is inaccessible.
    #[serde(serialize_with = "serialize_paths")]
    pub split_directories: Vec<PathBuf>,
    /// The jail's tree, in the order that it would be built. The `landlock` arm has none.
    pub mounts: Vec<PlannedMount>,
    /// The warnings. They serialize as in `pinfold check --json`, in command-line syntax.
    #[serde(rename = "warnings", serialize_with = "serialize_warnings")]
    pub notices: Vec<Notice>,
}

/// One object that would be pinned.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedGrant {
    /// Its access.
    pub access: Access,
    /// Its real path.
    #[serde(with = "lossless")]
    pub path: PathBuf,
    /// Its source: `policy`, `profile` or `baseline`.
    pub from: &'static str,
    /// Whether it is absent, and would be created.
    pub made: bool,
}

/// One step in building a jail's tree.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedMount {
    /// The mount point in the jail.
    #[serde(with = "lossless")]
    pub at: PathBuf,
    /// `ro`, `rw`, `dev` or `copy` for the host's files. The jail's own are `tmpfs`, `proc`,
    /// `devices`, `terminals`, `mask`, `link`, and `lead` and `dir`, which only contain other mount points.
    pub kind: &'static str,
    /// The host's path, or a symlink's target.
    #[serde(serialize_with = "lossless::optional", skip_serializing_if = "Option::is_none")]
    pub source: Option<PathBuf>,
}

fn serialize_warnings<S: Serializer>(notices: &[Notice], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(notices.iter().map(|notice| notice.render(Syntax::CommandLine)))
}

fn serialize_paths<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| lossless::Text(path.as_ref())))
}

/// Runs the re-gate and plans a jail, with no side effects.
pub(crate) fn check_policy(config: &DispatchConfig) -> Result<Report> {
    let (admitted, mut findings) = admit_for_check(&config.grants)?;
    let inputs = DispatchInputs::new(
        &config.host,
        config.journal.as_ref(),
        config.checkpoint.as_ref(),
        admitted,
        None,
    )?;
    findings.extend(inputs.check_cwd().err().map(|error| Notice::from_refusal(&error)));
    let (plan, fallback) = try_each_arm(config, &inputs, |plan, notice| {
        require_working_arm(&config.host, plan.arm()).map(|()| (plan, notice))
    })?;
    findings.extend(inputs.deny_plan.find_tracked_denies(&inputs.effective_grants));
    let grants = inputs.effective_grants.list.iter().map(|entry| PlannedGrant {
        access: entry.access,
        path: entry.path.clone(),
        from: match entry.source {
            Source::User => "policy",
            Source::Profile(_) => "profile",
            Source::Baseline => "baseline",
        },
        made: entry.stat.is_none(),
    });
    let [written_denies, implied_denies, exceptions] = config.grants.list_deny_labels();
    let implied_range = written_denies.len()..written_denies.len() + implied_denies.len();
    let notices =
        inputs.effective_grants.notices.iter().cloned().chain(lint_grants(&inputs.admitted)?);
    Ok(Report {
        begin: plan.begin_event(&config.grants),
        net: config.grants.net(),
        network_rules: super::network::format_rules(config.grants.network_rules()),
        profiles: config.grants.profiles().to_vec(),
        grants: grants.collect(),
        denies: [written_denies, implied_denies, exceptions].concat(),
        implied_range,
        split_directories: plan
            .split
            .iter()
            .flat_map(|split| &split.directories)
            .cloned()
            .collect(),
        mounts: plan.mounts.iter().map(|mount| describe_mount(&plan, mount)).collect(),
        notices: findings.into_iter().chain(notices).chain(fallback).collect(),
    })
}

fn describe_mount(plan: &Plan, Mount { target: at, kind: mount_kind, .. }: &Mount) -> PlannedMount {
    let (kind, source) = match mount_kind {
        MountKind::Bind { pin, mode } => {
            let kind = match mode {
                BindMode::Writable => "rw",
                BindMode::Device => "dev",
                BindMode::ReadOnly | BindMode::Protected => "ro",
            };
            (kind, Some(plan.pins[*pin].path.clone()))
        }
        MountKind::Copy { pin } => ("copy", Some(plan.pins[*pin].path.clone())),
        MountKind::Symlink(target) => ("link", Some(target.clone())),
        MountKind::Mask { .. } | MountKind::RenameBarrier => ("mask", None),
        MountKind::Proc { .. } => ("proc", None),
        MountKind::Dev => ("devices", None),
        MountKind::Devpts => ("terminals", None),
        MountKind::WritableTmpfs => ("tmpfs", None),
        MountKind::SkeletonTmpfs => ("lead", None),
        MountKind::Dir => ("dir", None),
    };
    PlannedMount { at: at.clone(), kind, source }
}

impl Report {
    fn write_grants(&self, f: &mut fmt::Formatter<'_>, source: &str) -> fmt::Result {
        let grants = self.grants.iter().filter(|grant| grant.from == source);
        let lines = grants.map(|PlannedGrant { access, path, made, .. }| {
            format!("{access:9} {}{}", printable(path), if *made { " (to be created)" } else { "" })
        });
        write_section(f, &format!("grants of the {source}"), lines)
    }
}

/// Writes nothing if `lines` is empty.
fn write_section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    lines: impl IntoIterator<Item: fmt::Display>,
) -> fmt::Result {
    let mut lines = lines.into_iter().peekable();
    if lines.peek().is_none() {
        return Ok(());
    }
    writeln!(f, "{title}")?;
    lines.try_for_each(|line| writeln!(f, "  {line}"))?;
    writeln!(f)
}

/// What the user wrote comes first, and what pinfold added to it follows.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list_denies = |is_implied: bool| {
            let denies = self.denies.iter().enumerate();
            denies
                .filter(move |(index, _)| self.implied_range.contains(index) == is_implied)
                .map(|(_, deny)| deny)
        };
        self.write_grants(f, "policy")?;
        write_section(f, "denies of the policy", list_denies(false))?;
        write_section(f, "split directories", self.split_directories.iter().map(printable))?;
        write_section(f, "network rules", &self.network_rules)?;
        write_section(f, "profiles", &self.profiles)?;
        self.write_grants(f, "profile")?;
        write_section(f, "denies of the profile and of pinfold", list_denies(true))?;
        self.write_grants(f, "baseline")?;

        let Begin { arm, landlock_abi, guarantees, waived, broker, .. } = &self.begin;
        writeln!(
            f,
            "arm         {}, Landlock ABI {landlock_abi}",
            arm.as_deref().unwrap_or_default()
        )?;
        writeln!(f, "net         {}", self.net)?;
        for (title, names) in [("guarantees", guarantees), ("waived", waived), ("broker", broker)] {
            if !names.is_empty() {
                writeln!(f, "{title:11} {}", names.join(", "))?;
            }
        }
        self.mounts.first().map(|_| writeln!(f, "\nmounts")).transpose()?;
        for PlannedMount { at, kind, source } in
            self.mounts.iter().filter(|mount| mount.kind != "dir")
        {
            let source = source.iter().filter(|&source| source != at);
            let source: String =
                source.map(|source| format!(" -> {}", printable(source))).collect();
            writeln!(f, "  {kind:9} {}{source}", printable(at))?;
        }
        self.profiles
            .iter()
            .try_for_each(|entry| write!(f, "\nprofile {entry}\n{}", entry.source()))
    }
}
