//! Real clients, with no proxy variable and no setting but the mock's certificate.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::fixture::{TestNetwork, run_in_test_network};
use super::mocks::{MockServer, listen};
use crate::support::{CommandOutput, build_unconfined_command, get_cargo_path, report_skip};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin";

/// A certificate for both names, signed by `ws/ca.pem`, so that a client can fail only because of
/// the rules.
const CERTIFICATE_SCRIPT: &str = "cd ..
    request='openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256'
    $request -subj /CN=mock-ca -keyout ca.key -out ws/ca.pem -addext keyUsage=keyCertSign
    $request -subj /CN=mock -keyout server.key -out server.pem -CA ws/ca.pem -CAkey ca.key \
        -addext subjectAltName=DNS:api.test,DNS:other.test -addext basicConstraints=CA:FALSE";

const REPOSITORY_SCRIPT: &str = "git init -q ../www/repository; cd ../www/repository
    echo mock >file; git add file; git -c user.name=a -c user.email=a@example.test commit -qm file
    git update-server-info";

/// Runs `test` if each of `programs` is installed.
#[track_caller]
fn run_with_programs(programs: &[&str], test: impl FnOnce(&TestNetwork)) {
    let is_installed =
        |name: &&str| PATH.split(':').any(|directory| Path::new(directory).join(name).exists());
    match programs.iter().find(|name| !is_installed(name)) {
        Some(name) => report_skip(&format!("install {name}")),
        None => run_in_test_network(test),
    }
}

fn run_script(mut shell: Command, script: &str) -> CommandOutput {
    CommandOutput::capture(shell.env("PATH", PATH).args(["-ec", script]))
}

#[track_caller]
fn run_on_host(network: &TestNetwork, script: &str) {
    run_script(build_unconfined_command(&network.scratch, "sh"), script).expect_success();
}

struct ServerProcess(Child);

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Serves `www/` as both `api.test` and `other.test`, from one address.
fn start_https_server(network: &TestNetwork) -> ServerProcess {
    network.scratch.write_file("www/file", "mock\n");
    network.resolver.set_addresses("other.test", &["11.0.0.1"]);
    run_on_host(network, CERTIFICATE_SCRIPT);
    let mut command = build_unconfined_command(&network.scratch, "python3");
    command.args(["-c", include_str!("https_server.py")]).current_dir(network.scratch.path("www"));
    ServerProcess(command.stdin(OwnedFd::from(listen("11.0.0.1:443"))).spawn().unwrap())
}

/// `script` prints `mock` if it reaches `$HOST`. It must reach `api.test` on each arm, and must
/// fail on `other.test` although it reaches that unconfined.
#[track_caller]
fn assert_client_is_filtered(network: &TestNetwork, flags: &str, script: &str) {
    let build_script = |host| {
        let prefix = "export CA=$PWD/ca.pem WS=$PWD; cd \"$(mktemp -d -p .)\"; export HOME=$PWD";
        format!("export HOST={host}; {prefix}; {script}")
    };
    assert_eq!(
        run_script(build_unconfined_command(&network.scratch, "sh"), &build_script("other.test"))
            .expect_success(),
        "mock\n"
    );
    network.run_on_each_arm(|jail| {
        let run_client = |host| {
            let mut shell = jail.build_command(flags);
            shell.arg("sh");
            run_script(shell, &build_script(host))
        };
        assert_eq!(run_client("api.test").expect_success(), "mock\n");
        assert!(jail.read_events("net.connect")[0].starts_with("api.test "));
        run_client("other.test").expect_failure();
        assert_eq!(jail.read_events("net.connect"), [""; 0]);
        assert!(jail.read_events("net.denied")[0].starts_with("other.test "));
    });
}

#[track_caller]
fn assert_https_client_is_filtered(
    program: &str,
    prepare: impl FnOnce(&TestNetwork),
    script: &str,
) {
    run_with_programs(&["openssl", "python3", program], |network| {
        let _server = start_https_server(network);
        prepare(network);
        assert_client_is_filtered(network, "--allow-host api.test", script);
    });
}

#[test]
fn curl_reaches_only_the_allowed_host() {
    assert_https_client_is_filtered("curl", |_| {}, "curl -sSf --cacert $CA https://$HOST/file");
}

#[test]
fn curl_cannot_name_another_tls_server_on_an_allowed_address() {
    run_with_programs(&["openssl", "python3", "curl"], |network| {
        let _server = start_https_server(network);
        let arguments = [
            "-sSf",
            "--cacert",
            "ca.pem",
            "--connect-to",
            "::api.test:",
            "https://other.test/file",
        ];
        assert_eq!(
            CommandOutput::capture(
                build_unconfined_command(&network.scratch, "curl").args(arguments)
            )
            .expect_success(),
            "mock\n"
        );
        network.run_on_each_mechanism(|jail| {
            CommandOutput::capture(
                jail.build_command("--allow-host api.test").arg("curl").args(arguments),
            )
            .expect_failure();
            assert_eq!(jail.read_events("net.denied"), ["other.test 443 no allow-host covers it"]);
            assert_eq!(jail.read_events("net.close"), ["api.test 443 0 0"]);
        });
    });
}

#[test]
fn git_over_https_reaches_only_the_allowed_host() {
    let script =
        "GIT_SSL_CAINFO=$CA git clone -q https://$HOST/repository/.git; cat repository/file";
    assert_https_client_is_filtered(
        "git",
        |network| run_on_host(network, REPOSITORY_SCRIPT),
        script,
    );
}

#[test]
fn git_over_ssh_reaches_only_the_allowed_host() {
    run_with_programs(&["git", "ssh", "ssh-keygen", "dropbear"], |network| {
        let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let home = network.scratch.home.display();
        network.replace_file("/etc/passwd", &format!("mock:x:{uid}:{gid}::{home}:/bin/sh\n"));
        run_on_host(network, REPOSITORY_SCRIPT);
        run_on_host(
            network,
            "dropbearkey -t ed25519 -f ../host_key; ssh-keygen -q -t ed25519 -N '' -f key
             mkdir -m 700 ~/.ssh; cp key.pub ~/.ssh/authorized_keys; ln -s ../www/repository ~",
        );
        let host_key = network.scratch.path("host_key");
        MockServer::start("0.0.0.0:22", move |stream| {
            let mut server = Command::new("/usr/sbin/dropbear");
            server.args(["-i", "-r"]).arg(&host_key).stderr(Stdio::null());
            server
                .stdin(OwnedFd::from(stream.try_clone()?))
                .stdout(OwnedFd::from(stream))
                .status()
                .map(drop)
        });
        let script = "export GIT_SSH_COMMAND=\"ssh -F none -i $WS/key -o IdentitiesOnly=yes \
                      -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null\"
                      git clone -q mock@$HOST:repository; cat repository/file";
        assert_client_is_filtered(network, "--allow-host api.test:22", script);
    });
}

#[test]
fn node_fetch_reaches_only_the_allowed_host() {
    let script = "NODE_EXTRA_CA_CERTS=$CA node -e 'fetch(`https://${process.env.HOST}/file`)
                  .then(async response => process.stdout.write(await response.text()))'";
    assert_https_client_is_filtered("node", |_| {}, script);
}

#[test]
fn python_urllib_reaches_only_the_allowed_host() {
    let script = "SSL_CERT_FILE=$CA python3 -c 'import sys, urllib.request as request; \
                  print(request.urlopen(sys.argv[1]).read().decode().strip())' https://$HOST/file";
    assert_https_client_is_filtered("python3", |_| {}, script);
}

#[test]
fn static_go_program_reaches_only_the_allowed_host() {
    let source = r#"package main
        import ("io"; "net"; "os")
        func main() {
            connection, err := net.Dial("tcp", os.Args[1])
            if err != nil { panic(err) }
            io.Copy(os.Stdout, connection)
        }"#;
    run_with_programs(&["go"], |network| {
        MockServer::start("0.0.0.0:443", |mut stream| stream.write_all(b"mock\n"));
        network.scratch.write_file("ws/client.go", source);
        run_on_host(network, "CGO_ENABLED=0 go build client.go");
        assert_client_is_filtered(network, "--allow-host api.test", "$WS/client $HOST:443");
    });
}

#[test]
fn java_reaches_only_the_allowed_host() {
    let source = "class Client { public static void main(String[] arguments) throws Exception {
        java.net.URI.create(arguments[0]).toURL().openStream().transferTo(System.out); } }";
    let build_client = |network: &TestNetwork| {
        network.scratch.write_file("ws/Client.java", source);
        run_on_host(
            network,
            "javac Client.java; keytool -importcert -noprompt -file ca.pem -keystore store -storepass dummy-password",
        );
    };
    let script = "java -XX:TieredStopAtLevel=1 -XX:-UsePerfData -cp $WS -Djavax.net.ssl.trustStore=$WS/store \
                  -Djavax.net.ssl.trustStorePassword=dummy-password Client https://$HOST/file";
    assert_https_client_is_filtered("javac", build_client, script);
}

#[test]
fn pip_reaches_only_the_allowed_host() {
    let publish_wheel = |network: &TestNetwork| {
        let scratch = &network.scratch;
        scratch.write_file(
            "ws/mock-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: mock\nVersion: 1\n",
        );
        scratch
            .write_file("ws/mock-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            .create_dir("www/mock");
        run_on_host(
            network,
            "python3 -m zipfile -c ../www/mock/mock-1-py3-none-any.whl mock-1.dist-info",
        );
    };
    let script = "PIP_CONFIG_FILE=/dev/null pip3 download -q --disable-pip-version-check --retries 0 \
                  --cert $CA --index-url https://$HOST mock; ls *.whl | cut -d- -f1";
    assert_https_client_is_filtered("pip3", publish_wheel, script);
}

#[test]
fn npm_reaches_only_the_allowed_host() {
    let publish_package = |network: &TestNetwork| {
        let version = r#"{"name": "mock", "version": "1.0.0"}"#;
        let package = format!(
            r#"{{"name": "mock", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {version}}}}}"#
        );
        network.scratch.write_file("www/mock", package);
    };
    let script = "npm view --no-update-notifier --fetch-retries 0 --cafile $CA --registry https://$HOST mock name";
    assert_https_client_is_filtered("npm", publish_package, script);
}

#[test]
fn cargo_reaches_only_the_allowed_host() {
    let cargo = get_cargo_path();
    run_with_programs(&["openssl", "python3", &cargo], |network| {
        let _server = start_https_server(network);
        let checksum = "0".repeat(64);
        let entry = format!(
            r#"{{"name":"mock","vers":"1.0.0","deps":[],"features":{{}},"cksum":"{checksum}"}}"#
        );
        network
            .scratch
            .write_file("www/config.json", r#"{"dl": "https://api.test"}"#)
            .write_file("www/mo/ck/mock", entry);
        let manifest = "package.name = 'client'\nlib.path = 'lib.rs'\ndependencies.mock = { version = '1', registry = 'mock' }";
        network.scratch.write_file("ws/manifest", manifest);
        let toolchain = Path::new(&cargo).ancestors().nth(2).unwrap().display();
        let script = format!(
            "cp $WS/manifest Cargo.toml; PATH={toolchain}/bin:$PATH CARGO_HTTP_CAINFO=$CA CARGO_NET_RETRY=0 \
             CARGO_REGISTRIES_MOCK_INDEX=sparse+https://$HOST/ cargo -q generate-lockfile
             grep -om1 mock Cargo.lock"
        );
        assert_client_is_filtered(
            network,
            &format!("--allow-host api.test --read {toolchain}"),
            &script,
        );
    });
}

#[test]
fn redis_cli_reaches_only_the_allowed_host() {
    run_with_programs(&["redis-cli"], |network| {
        MockServer::start("0.0.0.0:6379", |mut stream| {
            stream.read_exact(&mut [0; b"*1\r\n$4\r\nPING\r\n".len()])?;
            stream.write_all(b"+mock\r\n")
        });
        assert_client_is_filtered(network, "--allow-host api.test:6379", "redis-cli -h $HOST PING");
    });
}
