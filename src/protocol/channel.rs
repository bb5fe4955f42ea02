//! The socket between the engine and a stage. Each message is a 32-bit length and a postcard body.
//!
//! The jail is killed when the engine's end closes, which also happens if the engine dies.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fork::CloseOnFork;

/// The kernel's `SCM_MAX_FD`.
pub(crate) const MAX_FDS: usize = 253;

#[derive(Debug)]
pub(crate) struct Channel(CloseOnFork<UnixStream>);

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Channel {
        Channel(CloseOnFork::disabled(fd.into()))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    /// Returns the local channel and the descriptor of its peer. A forked child cannot use the
    /// channel.
    pub(crate) fn pair() -> io::Result<(Channel, OwnedFd)> {
        UnixStream::pair().map(|(local, peer)| (Channel(CloseOnFork::new(local)), peer.into()))
    }

    pub(crate) fn send(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let mut frame = vec![0; 4];
        postcard::to_extend(message, &mut frame).map_err(io::Error::other)?;
        let length = u32::try_from(frame.len() - 4).map_err(|_| Errno::MSGSIZE)?;
        frame[..4].copy_from_slice(&length.to_le_bytes());

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::TOOMANYREFS.into());
        }
        let mut unsent = &frame[..];
        while !unsent.is_empty() {
            let data = [IoSlice::new(unsent)];
            unsent = &unsent
                [retry_on_intr(|| sendmsg(self, &data, &mut control, SendFlags::NOSIGNAL))?..];
            control.clear();
        }
        Ok(())
    }

    /// Receives a message and its descriptors. Returns `None` once the peer has closed the socket.
    pub(crate) fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let mut length = [0; 4];
        let (count, fds) = match self.receive_bytes(&mut length) {
            Ok((0, _)) | Err(Errno::CONNRESET) => return Ok(None),
            Err(Errno::MFILE) => {
                // Skip the body, so that the next message can still be received.
                io::copy(&mut (&*self.0).take(u32::from_le_bytes(length).into()), &mut io::sink())?;
                return Err(Errno::MFILE.into());
            }
            other => other?,
        };
        (&*self.0).read_exact(&mut length[count..])?;
        let length = u32::from_le_bytes(length);
        let mut body = Vec::with_capacity(length.min(1 << 20) as usize);
        (&*self.0).take(length.into()).read_to_end(&mut body)?;
        Ok(Some((postcard::from_bytes_exact(&body).map_err(io::Error::other)?, fds)))
    }

    pub(crate) fn receive_bytes(
        &self,
        buffer: &mut [u8],
    ) -> rustix::io::Result<(usize, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(buffer)];
        let received =
            retry_on_intr(|| recvmsg(self, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received_fds) = message {
                fds.extend(received_fds);
            }
        }
        // The kernel drops descriptors that exceed `RLIMIT_NOFILE`, and one could be a ruleset.
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        Ok((received.bytes, fds))
    }
}
