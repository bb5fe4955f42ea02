use super::*;

fn check_host(host: &Host) -> Result<(), RefusalReason> {
    if host.to_string() == "allowed.test" {
        Ok(())
    } else {
        Err(RefusalReason::NotAllowed { layer: 0 })
    }
}

/// Inspects a whole stream, and asserts that the verdict does not depend on how it is segmented.
fn inspect_stream(stream: impl AsRef<[u8]>) -> Result<(), PrefaceError> {
    let verdicts = [usize::MAX, 7, 1].map(|chunk_size| {
        let mut inspector = Inspector::default();
        stream
            .as_ref()
            .chunks(chunk_size)
            .try_for_each(|chunk| inspector.inspect(chunk, &check_host))?;
        inspector.inspect_end()
    });
    assert!(verdicts.iter().all(|verdict| *verdict == verdicts[0]), "{verdicts:?}");
    verdicts[0].clone()
}

#[track_caller]
fn assert_names_other_host(stream: impl AsRef<[u8]>) {
    let host = Host::parse("other.test").unwrap();
    let expected = PrefaceError::Refused(host, RefusalReason::NotAllowed { layer: 0 });
    assert_eq!(inspect_stream(stream), Err(expected));
}

fn prepend_length(data: &[u8]) -> Vec<u8> {
    [&(data.len() as u16).to_be_bytes(), data].concat()
}

/// A ClientHello, split into records of `record_size` bytes.
fn build_client_hello(server_name: Option<&str>, record_size: usize) -> Vec<u8> {
    let mut extensions = vec![0, 13, 0, 4, 0, 2, 4, 3];
    if let Some(name) = server_name {
        let entry = [&[0], &prepend_length(name.as_bytes())[..]].concat();
        extensions.extend([&[0, 0], &prepend_length(&prepend_length(&entry))[..]].concat());
    }
    let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xc0, 0x2b, 1, 0], &prepend_length(&extensions)]
        .concat();
    let message = [&[1, 0], &prepend_length(&body)[..]].concat();
    message
        .chunks(record_size)
        .flat_map(|part| [&[22, 3, 1], &prepend_length(part)[..]].concat())
        .collect()
}

const ALLOWED_REQUEST: &str = "GET / HTTP/1.1\r\nHost: Allowed.Test.:80\r\n\r\n";
const OTHER_REQUEST: &str = "GET / HTTP/1.1\r\nhOsT: other.test\r\n\r\n";

#[test]
fn the_tls_server_name_is_checked_however_it_is_fragmented() {
    for record_size in [1000, 5] {
        assert_eq!(inspect_stream(build_client_hello(Some("allowed.test"), record_size)), Ok(()));
        assert_eq!(inspect_stream(build_client_hello(None, record_size)), Ok(()));
        assert_names_other_host(build_client_hello(Some("other.test"), record_size));
    }
}

#[test]
fn early_data_may_follow_the_client_hello() {
    let early_data = [&[20, 3, 3, 0, 1, 1, 23, 3, 3][..], &prepend_length(&[9; 8000])].concat();
    assert_eq!(
        inspect_stream([build_client_hello(Some("allowed.test"), 1000), early_data].concat()),
        Ok(())
    );
}

#[test]
fn a_record_before_the_client_hello_does_not_hide_it() {
    for record in [&[21, 3, 1, 0, 2, 1, 90][..], &[20, 3, 1, 0, 1, 1], &[22, 3, 1, 0, 0]] {
        let stream = [record, &build_client_hello(Some("other.test"), 1000)].concat();
        assert!(inspect_stream(stream).is_err(), "{record:?}");
    }
}

#[test]
fn every_request_on_a_connection_is_checked_and_no_body_is() {
    let post = "POST / HTTP/1.1\r\nHost: allowed.test\r\n";
    let length = OTHER_REQUEST.len();
    for first_request in [
        ALLOWED_REQUEST.into(),
        "\r\nGET / HTTP/1.0\n\n".into(),
        format!("{post}Content-Length: {length}\r\n\r\n{OTHER_REQUEST}"),
        format!(
            "{post}Transfer-Encoding: chunked\r\n\r\n{length:x};a=b\r\n{OTHER_REQUEST}\r\n0\r\nA: b\r\n\r\n"
        ),
        format!("{post}Upgrade: websocket\r\n\r\n"),
    ] {
        assert_eq!(inspect_stream(format!("{first_request}{ALLOWED_REQUEST}")), Ok(()));
        assert_names_other_host(format!("{first_request}{OTHER_REQUEST}"));
    }
}

#[test]
fn the_request_target_and_each_host_header_are_checked() {
    assert_names_other_host("GET http://other.test/ HTTP/1.1\r\nHost: allowed.test\r\n\r\n");
    assert_names_other_host("CONNECT other.test:443 HTTP/1.1\r\nHost: allowed.test\r\n\r\n");
    assert_names_other_host("GET / HTTP/1.1\r\nHost: allowed.test\r\nHost: other.test\r\n\r\n");
}

#[test]
fn a_long_method_does_not_end_the_inspection() {
    for length in [64, 65, 2 * MAX_HEAD_BYTES] {
        let prefix = "A".repeat(length);
        assert_eq!(inspect_stream(format!("{prefix}{ALLOWED_REQUEST}")), Ok(()));
        assert_names_other_host(format!("{prefix}{OTHER_REQUEST}"));
        assert_names_other_host(format!("{prefix}{ALLOWED_REQUEST}{OTHER_REQUEST}"));
    }
}

#[test]
fn http_whose_server_name_is_ambiguous_is_refused() {
    for stream in [
        "GET / HTTP/1.1\r\nHost: other.test",
        "GET  /  HTTP/1.1\r\nHost: other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost : other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: allowed.test\r\n other.test\r\n\r\n",
        "GET http://allowed.test@other.test/ HTTP/1.1\r\n\r\n",
        "GET http://other.test/\r\n",
        "GET /\r\nHost: other.test\r\n\r\n",
        "GET / RTSP/1.0\r\nHost: other.test\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        &format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(MAX_HEAD_BYTES)),
    ] {
        assert!(matches!(inspect_stream(stream), Err(PrefaceError::Unreadable(_))), "{stream:.80}");
    }
}

#[test]
fn other_protocols_pass() {
    let upgrade = b"GET / HTTP/1.1\r\nHost: allowed.test\r\nUpgrade: websocket\r\n\r\n";
    for stream in [
        b"SSH-2.0-client\r\n\0\0\0\x0c".to_vec(),
        b"PING".to_vec(),
        vec![b'x'; 2 * MAX_HEAD_BYTES],
        [&upgrade[..], b"\x81\x05hello"].concat(),
    ] {
        assert_eq!(inspect_stream(stream), Ok(()));
    }
}
