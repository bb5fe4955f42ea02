//! The descriptors that accompany a job. Each is sent with its role, so their order has no meaning
//! beyond that of `output_parents`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Channel, Job, MAX_FDS};

/// `Fd` is a `BorrowedFd` in the engine, and an `OwnedFd` in the stage.
#[derive(Debug)]
pub(crate) struct JobFds<Fd> {
    pub command_ruleset: Option<Fd>,
    pub stage_ruleset: Option<Fd>,
    pub exec_ruleset: Option<Fd>,
    /// A pidfd of bwrap, so that the jail is killed if bwrap is.
    pub supervisor_pidfd: Option<Fd>,
    pub relay_channel: Option<Fd>,
    pub mounter_socket: Option<Fd>,
    pub checkpoint_socket: Option<Fd>,
    pub checkpoint_lease: Option<Fd>,
    /// The directory of the command's cgroup.
    pub cgroup: Option<Fd>,
    /// Indexed by [`Output::parent_index`](crate::plan::Output::parent_index).
    pub output_parents: Vec<Fd>,
    /// The command's descriptors, each with its number in the command.
    pub child_fds: Vec<(Fd, RawFd)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum FdRole {
    CommandRuleset,
    StageRuleset,
    ExecRuleset,
    SupervisorPidfd,
    RelayChannel,
    MounterSocket,
    CheckpointSocket,
    CheckpointLease,
    Cgroup,
    OutputParent,
    Child(RawFd),
}

impl<Fd> Default for JobFds<Fd> {
    fn default() -> Self {
        JobFds {
            command_ruleset: None,
            stage_ruleset: None,
            exec_ruleset: None,
            supervisor_pidfd: None,
            relay_channel: None,
            mounter_socket: None,
            checkpoint_socket: None,
            checkpoint_lease: None,
            cgroup: None,
            output_parents: Vec::new(),
            child_fds: Vec::new(),
        }
    }
}

impl<Fd> JobFds<Fd> {
    fn into_roles(self) -> (Vec<FdRole>, Vec<Fd>) {
        let optional_fds = [
            (FdRole::CommandRuleset, self.command_ruleset),
            (FdRole::StageRuleset, self.stage_ruleset),
            (FdRole::ExecRuleset, self.exec_ruleset),
            (FdRole::SupervisorPidfd, self.supervisor_pidfd),
            (FdRole::RelayChannel, self.relay_channel),
            (FdRole::MounterSocket, self.mounter_socket),
            (FdRole::CheckpointSocket, self.checkpoint_socket),
            (FdRole::CheckpointLease, self.checkpoint_lease),
            (FdRole::Cgroup, self.cgroup),
        ];
        (optional_fds.into_iter().filter_map(|(role, fd)| Some((role, fd?))))
            .chain(self.output_parents.into_iter().map(|fd| (FdRole::OutputParent, fd)))
            .chain(self.child_fds.into_iter().map(|(fd, number)| (FdRole::Child(number), fd)))
            .unzip()
    }

    /// Fails with `EBADMSG` if the counts differ, or if a role that takes one descriptor is repeated.
    fn from_roles(roles: Vec<FdRole>, fds: Vec<Fd>) -> Result<Self, Errno> {
        if roles.len() != fds.len() {
            return Err(Errno::BADMSG);
        }
        let mut job_fds = JobFds::default();
        for (role, fd) in roles.into_iter().zip(fds) {
            let slot = match role {
                FdRole::CommandRuleset => &mut job_fds.command_ruleset,
                FdRole::StageRuleset => &mut job_fds.stage_ruleset,
                FdRole::ExecRuleset => &mut job_fds.exec_ruleset,
                FdRole::SupervisorPidfd => &mut job_fds.supervisor_pidfd,
                FdRole::RelayChannel => &mut job_fds.relay_channel,
                FdRole::MounterSocket => &mut job_fds.mounter_socket,
                FdRole::CheckpointSocket => &mut job_fds.checkpoint_socket,
                FdRole::CheckpointLease => &mut job_fds.checkpoint_lease,
                FdRole::Cgroup => &mut job_fds.cgroup,
                FdRole::OutputParent => {
                    job_fds.output_parents.push(fd);
                    continue;
                }
                FdRole::Child(number) => {
                    job_fds.child_fds.push((fd, number));
                    continue;
                }
            };
            if slot.replace(fd).is_some() {
                return Err(Errno::BADMSG);
            }
        }
        Ok(job_fds)
    }
}

/// Sends `job` with the first [`MAX_FDS`] descriptors, and an empty message with each further batch.
pub(crate) fn send_job(channel: &Channel, job: &Job, fds: JobFds<BorrowedFd>) -> io::Result<()> {
    let (roles, fds) = fds.into_roles();
    let mut batches = fds.chunks(MAX_FDS);
    channel.send(&(job, roles), batches.next().unwrap_or_default())?;
    batches.try_for_each(|batch| channel.send(&(), batch))
}

/// Returns `None` if the engine has closed the channel.
pub(crate) fn receive_job(channel: &Channel) -> io::Result<Option<(Job, JobFds<OwnedFd>)>> {
    let Some(((job, roles), mut fds)) = channel.receive::<(Job, Vec<FdRole>)>()? else {
        return Ok(None);
    };
    for _ in 1..roles.len().div_ceil(MAX_FDS) {
        let Some(((), batch)) = channel.receive()? else { return Ok(None) };
        fds.extend(batch);
    }
    Ok(Some((job, JobFds::from_roles(roles, fds)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_descriptor_keeps_its_role() {
        let sent = JobFds {
            stage_ruleset: Some('a'),
            mounter_socket: Some('b'),
            output_parents: vec!['c', 'd'],
            child_fds: vec![('e', 9), ('f', 0)],
            ..JobFds::default()
        };
        let expected = format!("{sent:?}");
        let (roles, fds) = sent.into_roles();
        assert_eq!(format!("{:?}", JobFds::from_roles(roles, fds).unwrap()), expected);
    }

    #[test]
    fn missing_or_repeated_descriptor_is_an_error() {
        for fds in [vec!['a'], vec!['a', 'b']] {
            let result = JobFds::from_roles(vec![FdRole::CommandRuleset; 2], fds);
            assert_eq!(result.err(), Some(Errno::BADMSG));
        }
    }
}
