//! The `Host` of each HTTP/1 request on a connection. Finding the next request means following the
//! framing of each body (RFC 9112, section 6).

use httparse::{EMPTY_HEADER, Request, Status};

use super::{CheckHost, Inspector, MAX_HEAD_BYTES, PrefaceError, check_server_name};
use crate::policy::network::split_host_port;

/// Servers accept a method of any length. Only this much of the first one is kept.
const MAX_METHOD_BYTES: usize = 64;
const MAX_HEADER_COUNT: usize = 1024;
const MALFORMED: PrefaceError = PrefaceError::Unreadable("an HTTP request is malformed");

#[derive(Clone, Copy, Default)]
enum Position {
    /// In a first line that may belong to another protocol.
    #[default]
    FirstLine,
    Head,
    Body {
        remaining: u64,
    },
    ChunkSize,
    ChunkData {
        remaining: u64,
    },
    ChunkEnd,
    Trailers,
}

#[derive(Default)]
pub(in crate::egress) struct HttpStream {
    position: Position,
    /// The incomplete head, or the incomplete line of chunked framing.
    buffer: Vec<u8>,
}

impl HttpStream {
    /// Consumes some of `data`. Returns the next state if the stream stops being HTTP.
    pub(super) fn read(
        &mut self,
        data: &mut &[u8],
        check_host: CheckHost,
    ) -> Result<Option<Inspector>, PrefaceError> {
        if let Position::Body { remaining } | Position::ChunkData { remaining } = &mut self.position
        {
            let count = (*remaining).min(data.len() as u64);
            *data = &data[count as usize..];
            *remaining -= count;
            match self.position {
                Position::Body { remaining: 0 } => self.position = Position::Head,
                Position::ChunkData { remaining: 0 } => self.position = Position::ChunkEnd,
                _ => {}
            }
            return Ok(None);
        }
        // Servers skip empty lines before a request, and some skip spaces.
        if self.buffer.is_empty() && matches!(self.position, Position::FirstLine | Position::Head) {
            *data = data.trim_ascii_start();
        }
        let length = data.iter().position(|&byte| byte == b'\n').map_or(data.len(), |end| end + 1);
        self.buffer.extend(data.split_off(..length).unwrap_or_default());
        if matches!(self.position, Position::FirstLine) {
            let method_length =
                self.buffer.iter().take_while(|byte| byte.is_ascii_graphic()).count();
            self.buffer.drain(method_length.min(MAX_METHOD_BYTES)..method_length);
            if is_other_protocol(&self.buffer) {
                return Ok(Some(Inspector::Finished));
            }
        }
        if self.buffer.len() > MAX_HEAD_BYTES {
            return Err(PrefaceError::Unreadable("an HTTP request head exceeds 128 KiB"));
        }
        if self.buffer.ends_with(b"\n") { self.finish_line(check_host) } else { Ok(None) }
    }

    fn finish_line(&mut self, check_host: CheckHost) -> Result<Option<Inspector>, PrefaceError> {
        let buffer = &self.buffer[..];
        self.position = match self.position {
            Position::FirstLine | Position::Head => {
                self.position = Position::Head;
                if !buffer.ends_with(b"\n\r\n") && !buffer.ends_with(b"\n\n") {
                    // A server acts at once on a first line with no version (HTTP/0.9).
                    let is_first_line = !buffer.iter().rev().skip(1).any(|&byte| byte == b'\n');
                    let is_invalid = is_first_line && Request::new(&mut []).parse(buffer).is_err();
                    return if is_invalid { Err(MALFORMED) } else { Ok(None) };
                }
                match parse_head(buffer, check_host)? {
                    Some(position) => position,
                    None => return Ok(Some(Inspector::Undetected)),
                }
            }
            Position::ChunkSize => match httparse::parse_chunk_size(buffer) {
                Ok(Status::Complete((_, 0))) => Position::Trailers,
                Ok(Status::Complete((_, remaining))) => Position::ChunkData { remaining },
                _ => return Err(MALFORMED),
            },
            Position::ChunkEnd if buffer == b"\r\n" => Position::ChunkSize,
            Position::Trailers if buffer == b"\r\n" => Position::Head,
            Position::Trailers if buffer.ends_with(b"\r\n") => Position::Trailers,
            _ => return Err(MALFORMED),
        };
        self.buffer.clear();
        Ok(None)
    }

    pub(super) fn has_partial_head(&self) -> bool {
        match self.position {
            Position::FirstLine => has_request_syntax(&self.buffer),
            Position::Head => !self.buffer.is_empty(),
            _ => false,
        }
    }
}

/// Whether a first line, complete or not, is certainly not an HTTP request line.
fn is_other_protocol(line: &[u8]) -> bool {
    let delimiter = line.iter().find(|byte| !byte.is_ascii_graphic());
    delimiter.is_some_and(|byte| !byte.is_ascii_whitespace())
        || line.ends_with(b"\n") && !has_request_syntax(line)
}

/// Whether `line` has an HTTP version, an absolute URL, or a path as its second word.
fn has_request_syntax(line: &[u8]) -> bool {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.nth(1).is_some_and(|target| target.starts_with(b"/"))
        || line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/") || word.ends_with(b"://"))
}

/// Checks every server name in `head`. Returns the position after it, or `None` if the request asks
/// to switch protocols.
fn parse_head(head: &[u8], check_host: CheckHost) -> Result<Option<Position>, PrefaceError> {
    let line_count = head.iter().filter(|&&byte| byte == b'\n').count();
    let mut headers = vec![EMPTY_HEADER; line_count.min(MAX_HEADER_COUNT)];
    let mut request = Request::new(&mut headers);
    if request.parse(head) != Ok(Status::Complete(head.len())) {
        return Err(MALFORMED);
    }
    let get_values = |name: &'static str| {
        let matching =
            request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        matching
            .map(|header| str::from_utf8(header.value))
            .collect::<Result<Vec<_>, _>>()
            .or(Err(MALFORMED))
    };

    let is_connect = request.method == Some("CONNECT");
    let target_authority = match request.path.ok_or(MALFORMED)? {
        target if is_connect => Some(target),
        target if target.starts_with('/') || target == "*" => None,
        target => target.split_once("://").ok_or(MALFORMED)?.1.split(['/', '?']).next(),
    };
    for authority in get_values("host")?.into_iter().chain(target_authority) {
        check_server_name(split_host_port(authority).or(Err(MALFORMED))?.0, check_host)?;
    }

    // Where servers could disagree on the length of the body, it could smuggle another request.
    match (&get_values("transfer-encoding")?[..], &get_values("content-length")?[..]) {
        ([], [] | ["0"]) if is_connect || !get_values("upgrade")?.is_empty() => Ok(None),
        ([], [] | ["0"]) => Ok(Some(Position::Head)),
        ([], [length]) if length.bytes().all(|byte| byte.is_ascii_digit()) => {
            Ok(Some(Position::Body { remaining: length.parse().or(Err(MALFORMED))? }))
        }
        ([coding], []) if coding.eq_ignore_ascii_case("chunked") && request.version == Some(1) => {
            Ok(Some(Position::ChunkSize))
        }
        _ => Err(MALFORMED),
    }
}
