//! How ranks find their own job and no other, and what the coordinator's port does with everyone else.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::assert_as_if_unbroken;
use crate::signals::send;
use crate::support::{
    BINARY, Effect, Fault, Ranks, Running, Sandbox, is_frozen, process_status, side_by_side, wait_until,
};

const FLAGS: &str = "--train-steps 4 --workers 2";

fn notices(sandbox: &Sandbox) -> Vec<PathBuf> {
    let paths = sandbox.path("run").read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("rendezvous-")).collect()
}

/// Rank 0 of two, waiting for the other.
struct Host {
    running: Running,
    notice: PathBuf,
    invitation: Value,
}

impl Host {
    fn start(sandbox: &Sandbox) -> Self {
        let running = sandbox.as_rank(0, 2).start_training("run", FLAGS);
        // The file's draft has a longer extension, and may still be empty.
        let published = || notices(sandbox).into_iter().find(|path| path.extension() == Some("json".as_ref()));
        wait_until(|| published().is_some());
        let notice = published().unwrap();
        Self { running, invitation: serde_json::from_slice(&fs::read(&notice).unwrap()).unwrap(), notice }
    }

    fn connect(&self) -> TcpStream {
        let address = self.invitation["addresses"][0].as_str().unwrap();
        assert!(address.starts_with("127.0.0.1:"), "a job on one host listens at {address}");
        TcpStream::connect(address).unwrap()
    }

    fn with_secret(&self, message: impl std::fmt::Display) -> Vec<u8> {
        format!("{}\n{message}\n", self.invitation["secret"].as_str().unwrap()).into()
    }

    /// The coordinator must hang up with no more than its greeting said.
    fn assert_drops(&self, message: &[u8]) {
        let (mut stream, mut answer) = (self.connect(), Vec::new());
        drop(stream.write_all(message));
        drop(stream.read_to_end(&mut answer));
        let greeting = format!("{}\n", self.invitation["greeting"].as_str().unwrap());
        assert!(greeting.as_bytes().starts_with(&answer), "{}", String::from_utf8_lossy(&answer));
    }

    /// Returns callers that stay and say nothing.
    fn pester(&self) -> Vec<TcpStream> {
        self.assert_drops(b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n");
        self.assert_drops(format!("{}\n{}\n", "0".repeat(32), hello(env!("CARGO_PKG_VERSION"))).as_bytes());
        self.assert_drops(&vec![0xff; 4 << 20]);
        self.assert_drops(&self.with_secret(r#"{"version":7,"rank":-1"#));
        self.assert_drops(&self.with_secret(hello(&"9".repeat(4 << 20))));
        (0..200).map(|_| self.connect()).collect()
    }
}

fn hello(version: &str) -> Value {
    json!({"version": version, "rank": 1, "size": 2, "host": "elsewhere"})
}

#[test]
fn strangers_and_bad_messages_do_no_harm_before_or_during_a_run() {
    let sandbox = Sandbox::new();
    let host = Host::start(&sandbox);
    let _silent = host.pester();
    let held = sandbox.with_faults([Fault::after_step(1, 2, Effect::FREEZE)]);
    let second = held.as_rank(1, 2).start_training("run", FLAGS);
    wait_until(|| is_frozen(second.id()));
    let _silent = host.pester();
    sandbox.as_rank(1, 2).train("run", FLAGS).is_refused(&["rank 1: ", "a job is already running in this folder"]);
    send("CONT", second.id());
    Ranks(vec![host.running, second]).finish().succeeds();
    assert_as_if_unbroken(&sandbox, FLAGS);
}

#[test]
fn idle_connections_do_not_use_up_a_low_limit_on_open_files() {
    let sandbox = Sandbox::new();
    let host = Host::start(&sandbox.through("prlimit --nofile=128", BINARY));
    let _silent = host.pester();
    let held = sandbox.with_faults([Fault::after_step(1, 2, Effect::FREEZE)]);
    let second = held.as_rank(1, 2).start_training("run", FLAGS);
    wait_until(|| is_frozen(second.id()) || process_status(second.id(), "State").is_some_and(|it| it.starts_with('Z')));
    let _more = host.pester();
    send("CONT", second.id());
    Ranks(vec![host.running, second]).finish().succeeds();
    assert_as_if_unbroken(&sandbox, FLAGS);
}

#[test]
fn another_version_is_refused() {
    let sandbox = Sandbox::new();
    let host = Host::start(&sandbox);
    let mut stream = host.connect();
    stream.write_all(&host.with_secret(hello("0.0.0"))).unwrap();
    assert!(BufReader::new(stream).lines().any(|line| line.unwrap().contains(r#""Leave":{"status":2"#)));
    host.running.finish().is_refused(&["rank 1 on elsewhere has lockstep 0.0.0", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_file_is_private_and_a_stale_one_is_replaced_and_then_removed() {
    let sandbox = Sandbox::new();
    let Host { running, notice, mut invitation } = Host::start(&sandbox);
    assert_eq!(notice.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    drop(running);

    // Another program has the killed job's port by now.
    let other = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    invitation["addresses"] = json!([other.local_addr().unwrap()]);
    fs::write(&notice, invitation.to_string()).unwrap();
    let second = sandbox.as_rank(1, 2).start_training("run", FLAGS);
    let (mut caller, mut told) = (other.accept().unwrap().0, Vec::new());
    caller.write_all(format!("lockstep {}\n", "0".repeat(32)).as_bytes()).unwrap();
    drop(caller.read_to_end(&mut told));
    assert_eq!(told, b"", "the secret is for the job's own coordinator");
    drop(other);

    Ranks(vec![sandbox.as_rank(0, 2).start_training("run", FLAGS), second]).finish().succeeds();
    assert_eq!(notices(&sandbox), [] as [PathBuf; 0]);
}

#[test]
fn jobs_on_one_machine_never_join_each_other() {
    let sandbox = Sandbox::new();
    let host = Host::start(&sandbox);
    sandbox.train_ranks(2, "elsewhere", FLAGS).succeeds();
    let stray = sandbox.as_rank(1, 2).with("TORCHELASTIC_RUN_ID", "another");
    stray.train("run", &format!("{FLAGS} --timeout 1")).ends(1, &["rank 1: did not meet rank 0", "rendezvous-"]);
    Ranks(vec![host.running, sandbox.as_rank(1, 2).start_training("run", FLAGS)]).finish().succeeds();
    sandbox.assert_same_state("run", "elsewhere");
}

#[test]
fn missing_and_duplicate_ranks_are_named() {
    let cases = [
        (&[0][..], 1, "announced 3 ranks, but ranks 1, 2 did not join within 3 seconds"),
        (&[0, 0, 0], 2, "two processes are rank 0"),
        (&[0, 1, 1], 2, "two processes are rank 1"),
    ];
    side_by_side(cases, |(ranks, status, message)| {
        let (sandbox, flags) = (Sandbox::new(), if status == 1 { "--timeout 3" } else { "" });
        let job = Ranks::start(ranks.len(), |at| sandbox.as_rank(ranks[at], 3).start_training("run", flags));
        job.finish().ends(status, &[message]);
        assert_eq!(notices(&sandbox), [] as [PathBuf; 0]);
    });
}

#[test]
fn a_busy_port_is_refused_at_once() {
    let (sandbox, taken) = (Sandbox::new(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let flag = format!("--port {}", taken.local_addr().unwrap().port());
    sandbox.as_rank(0, 2).train("run", &flag).is_refused(&[&format!("cannot use {flag}"), "leave it out"]);
}
