//! The cost of network rules: throughput, time per connection and start-up, beside a direct
//! loopback connection and srt's proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use pinfold::Arm;

use super::build_latency_schedule;
use crate::jail::{JailSpec, build_command_case};
use crate::measure::{BenchmarkCase, Schedule, time_call};
use crate::table::{Bound, ResultTable, Unit, print_target};
use crate::{Options, probe};

const DIRECT: &str = "direct";
const SRT: &str = "srt";
const CHUNK_BYTES: usize = 256 << 10;
const GIGABYTE: f64 = 1e9;

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    println!("\n## Network rules\n\nA client in the jail, and a server on the host's loopback.");
    let spec = JailSpec::create_and_enter(scratch, 10)?;
    let address = start_server()?;
    let measure = |count: usize, size: usize| {
        let arguments = ["download", &address, &count.to_string(), &size.to_string()];
        let cases = build_clients(options, &spec, &address, &arguments)?;
        Schedule::with_rounds(options.select_by_mode(7, 3)).run(cases)
    };

    let size = options.select_by_mode(1 << 30, 1 << 28);
    let mut medians = measure(1, size)?;
    // Seconds for each gigabyte, so that the inverse is a rate.
    medians
        .iter_mut()
        .flat_map(|(_, median)| median)
        .for_each(|time| *time *= GIGABYTE / size as f64);
    let mut table = ResultTable::default();
    table.push("one download", medians);
    table.print("median GB a second", Unit::PerSecond);
    let targets = table.print_target_header();
    for arm in Arm::ALL {
        targets.print_comparison(&format!("`{arm}`"), DIRECT, Bound::AtMost(2.0));
        targets.print_comparison(&format!("`{arm}`"), SRT, Bound::AtMost(0.5));
    }

    let mut table = ResultTable::default();
    table.push("connect, request, one byte, close", measure(options.select_by_mode(500, 100), 1)?);
    table.print("median µs a connection", Unit::Microseconds);
    table.print_target_header();
    for arm in Arm::ALL {
        let compute_overhead = |name: &str| table.compute_overheads(name, DIRECT)[0];
        let ratio = compute_overhead(&format!("`{arm}`"))
            .zip(compute_overhead(SRT))
            .map(|(pinfold_overhead, srt_overhead)| pinfold_overhead / srt_overhead);
        print_target(&format!("added by `{arm}` ÷ added by srt"), Bound::AtMost(0.5), &[ratio]);
    }
    measure_startup(options, &spec)
}

fn measure_startup(options: &Options, spec: &JailSpec) -> Result<()> {
    let mut table = ResultTable::default();
    for &arm in Arm::ALL {
        let mut filtered = spec.build_pinfold_command(options, Some(arm));
        filtered.args(["--allow-host", "api.test"]);
        let cases = vec![
            build_command_case("off", spec.build_pinfold_command(options, Some(arm))),
            build_command_case("filtered", filtered),
        ];
        table.push(format!("`{arm}`"), build_latency_schedule(options).run(cases)?);
    }
    table.print("median ms to run `/bin/true`", Unit::Milliseconds);
    table.print_target_header().print_comparison("filtered", "off", Bound::AtMost(1.15));
    Ok(())
}

fn build_clients(
    options: &Options,
    spec: &JailSpec,
    address: &str,
    arguments: &[&str],
) -> Result<Vec<BenchmarkCase<'static>>> {
    let argv = probe::build_argv(arguments)?;
    let build_case = |name: &str, mut command: Command| {
        BenchmarkCase::new(name, move || Ok(probe::run_and_parse(&mut command)?.elapsed))
    };
    let mut direct = Command::new(&argv[0]);
    direct.args(&argv[1..]);
    let mut cases = vec![build_case(DIRECT, direct)];
    for &arm in Arm::ALL {
        let mut pinfold = spec.build_pinfold_command(options, Some(arm));
        pinfold.args(["--allow-host", address, "--read"]).arg(&argv[0]).arg("--").args(&argv);
        cases.push(build_case(&format!("`{arm}`"), pinfold));
    }
    if let Ok(program) = options.peers.join(SRT).canonicalize() {
        let network = format!(r#"{{"allowedDomains": ["{address}"], "deniedDomains": []}}"#);
        let filesystem = r#"{"denyRead": [], "allowWrite": [], "denyWrite": []}"#;
        fs::write("srt.json", format!(r#"{{"network": {network}, "filesystem": {filesystem}}}"#))?;
        let mut srt = Command::new(program);
        srt.env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .args(["--settings", "srt.json", "--"])
            .args(&argv);
        cases.push(build_case(SRT, srt).mark_as_peer());
    }
    Ok(cases)
}

/// Starts a server that reads a size from each connection, and sends that many bytes.
fn start_server() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let chunk = vec![1; CHUNK_BYTES];
    let serve = move |mut stream: TcpStream| -> io::Result<()> {
        let mut request = [0; size_of::<usize>()];
        stream.read_exact(&mut request)?;
        let size = usize::from_be_bytes(request);
        (0..size)
            .step_by(CHUNK_BYTES)
            .try_for_each(|sent| stream.write_all(&chunk[..CHUNK_BYTES.min(size - sent)]))
    };
    thread::spawn(move || listener.incoming().for_each(|stream| drop(stream.and_then(&serve))));
    Ok(address)
}

/// The client: returns the mean time to connect and download `size` bytes, over `count` connections.
pub fn download(address: &str, count: u32, size: usize) -> Result<Duration> {
    let proxy_url = env::var("HTTPS_PROXY").ok();
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut download_once = |size: usize| {
        let mut stream = match &proxy_url {
            Some(url) => connect_through_proxy(url, address)?,
            None => TcpStream::connect(address)?,
        };
        stream.write_all(&size.to_be_bytes())?;
        let mut received = 0;
        while received < size {
            let count = stream.read(&mut buffer)?;
            ensure!(count > 0, "the download ended after {received} of {size} bytes");
            received += count;
        }
        Ok(())
    };
    // srt's proxy may not be listening yet when the command starts.
    (0..100).find_map(|_| {
        download_once(1).inspect_err(|_| thread::sleep(Duration::from_millis(20))).ok()
    });
    Ok(time_call(|| (0..count).try_for_each(|_| download_once(size)))? / count)
}

fn connect_through_proxy(url: &str, address: &str) -> Result<TcpStream> {
    let authority = url.strip_prefix("http://").context("HTTPS_PROXY is not an http:// URL")?;
    let (credentials, proxy) = authority.rsplit_once('@').unwrap_or(("", authority));
    let credentials = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(credentials)));
    let mut stream = TcpStream::connect(proxy.replace("localhost", "127.0.0.1"))?;
    let headers = format!("Host: {address}\r\nProxy-Authorization: Basic {credentials}");
    stream.write_all(format!("CONNECT {address} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let status_line = lines.next().unwrap_or_default();
    ensure!(status_line.contains(" 200"), "the proxy answered {status_line:?}");
    lines.find(String::is_empty);
    Ok(stream)
}
