//! Copying, comparing and checksumming file contents, in time proportional to their non-hole bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, SeekFrom, seek};
use rustix::io::Errno;

use super::inode::Inode;

/// Blocks of this size that contain only zeros are neither written nor checksummed.
const BLOCK_SIZE: usize = 4096;
const CHUNK_SIZE: u64 = 256 << 10;

/// A file's contents: a whole file, or a range of a checkpoint's `data` file.
pub(super) struct Content {
    pub file: File,
    pub offset: u64,
    pub length: u64,
}

fn is_zero_block(block: &[u8]) -> bool {
    block == &[0; BLOCK_SIZE][..block.len()]
}

impl Content {
    pub(super) fn of_inode(inode: &Inode) -> io::Result<Content> {
        Ok(Content { file: inode.open(OFlags::RDONLY)?, offset: 0, length: inode.state.size })
    }

    /// The start of the first block at or after `position` that may contain data.
    fn skip_hole(&self, position: u64) -> u64 {
        if self.length - position <= CHUNK_SIZE {
            return position;
        }
        match seek(&self.file, SeekFrom::Data(self.offset + position)) {
            Ok(start) if start - self.offset < self.length => {
                (start - self.offset) / BLOCK_SIZE as u64 * BLOCK_SIZE as u64
            }
            Ok(_) | Err(Errno::NXIO) => self.length,
            Err(_) => position,
        }
    }

    fn read_chunk(&self, position: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(CHUNK_SIZE.min(self.length - position) as usize, 0);
        self.file.read_exact_at(buffer, self.offset + position)
    }

    /// Passes each run of non-zero blocks to `write`, with its position. Returns the checksum.
    fn scan(&self, mut write: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<u32> {
        let (mut hasher, mut chunk) = (crc32fast::Hasher::new(), Vec::new());
        let mut position = self.skip_hole(0);
        while position < self.length {
            self.read_chunk(position, &mut chunk)?;
            let mut run_start = 0;
            for (block, start) in chunk.chunks(BLOCK_SIZE).zip((0..).step_by(BLOCK_SIZE)) {
                if is_zero_block(block) {
                    write(&chunk[run_start..start], position + run_start as u64)?;
                    run_start = start + block.len();
                } else {
                    hasher.update(&(position + start as u64).to_le_bytes());
                    hasher.update(block);
                }
            }
            write(&chunk[run_start..], position + run_start as u64)?;
            position = self.skip_hole(position + chunk.len() as u64);
        }
        Ok(hasher.finalize())
    }

    pub(super) fn compute_checksum(&self) -> io::Result<u32> {
        self.scan(|_, _| Ok(()))
    }

    /// Appends the contents to `destination`, whose length is `offset`. Returns the checksum.
    pub(super) fn append_to(&self, destination: &File, offset: u64) -> io::Result<u32> {
        let checksum =
            self.scan(|run, position| destination.write_all_at(run, offset + position))?;
        destination.set_len(offset + self.length)?;
        Ok(checksum)
    }

    /// Replaces the contents of `destination`.
    pub(super) fn overwrite(&self, destination: &File) -> io::Result<()> {
        // Freeing a file's blocks can take a millisecond, so a small file without holes reuses them.
        if self.length <= CHUNK_SIZE {
            let bytes = self.read_all()?;
            if !bytes.chunks(BLOCK_SIZE).any(is_zero_block) {
                destination.set_len(self.length)?;
                return destination.write_all_at(&bytes, 0);
            }
        }
        destination.set_len(0)?;
        self.append_to(destination, 0).map(drop)
    }

    pub(super) fn is_equal_to(&self, other: &Content) -> io::Result<bool> {
        if self.length != other.length {
            return Ok(false);
        }
        let (mut position, mut chunk, mut other_chunk) = (0, Vec::new(), Vec::new());
        while position < self.length && chunk == other_chunk {
            position = self.skip_hole(position).min(other.skip_hole(position));
            self.read_chunk(position, &mut chunk)?;
            other.read_chunk(position, &mut other_chunk)?;
            position += chunk.len() as u64;
        }
        Ok(chunk == other_chunk)
    }

    pub(super) fn read_all(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(self.length).map_err(io::Error::other)?];
        self.file.read_exact_at(&mut bytes, self.offset).map(|()| bytes)
    }
}
