//! Under Open MPI's real `mpirun`, in the plain build and in the one with `--features mpi`.

use std::fs;

use crate::golden::assert_five_steps_match_on;
use crate::resume::EVENTFUL;
use crate::signals::send;
use crate::support::{BINARY, Running, Sandbox};

const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader \
                      --mca oob_tcp_if_include lo";

/// Makes a test for each build out of each function that takes a binary. `scripts/test` makes the one with MPI.
macro_rules! in_both_builds {
    ($($test:ident),* $(,)?) => {
        mod plain_build {$(
            #[test]
            #[ignore = "needs Open MPI's mpirun"]
            fn $test() {
                super::$test(crate::support::BINARY);
            }
        )*}

        mod mpi_build {$(
            #[test]
            #[ignore = "needs Open MPI's mpirun, and a build with `--features mpi` in LOCKSTEP_MPI_BINARY"]
            fn $test() {
                super::$test(&std::env::var("LOCKSTEP_MPI_BINARY").expect("LOCKSTEP_MPI_BINARY names the MPI build"));
            }
        )*}
    };
}
pub(crate) use in_both_builds;

in_both_builds!(
    ranks_share_the_translation_of_standard_input,
    three_ranks_match_the_golden_weights,
    three_ranks_match_the_golden_weights_on_gpus,
    sigusr1_to_mpirun_saves_and_stops,
    a_killed_rank_ends_the_job_and_the_same_command_resumes
);

/// Each mpirun gets a scratch folder of its own, since one that ends removes the folder that another may be making.
pub fn under_mpirun(sandbox: &Sandbox, flags: &str, binary: &str) -> Sandbox {
    sandbox.with("OMPI_MCA_orte_tmpdir_base", sandbox.path("")).through(&format!("{MPIRUN} {flags}"), binary)
}

fn process_of(mpirun: &Running, rank: usize) -> u32 {
    let holds = |id: &u32, file: &str, text: String| {
        fs::read(format!("/proc/{id}/{file}")).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&text))
    };
    let ids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut children = ids.filter(|id| holds(id, "status", format!("\nPPid:\t{}\n", mpirun.id())));
    children.find(|id| holds(id, "environ", format!("OMPI_COMM_WORLD_RANK={rank}\0"))).unwrap()
}

/// Returns once there is a checkpoint. Only a failed test leaves it to `--max-time`.
fn start_endless(launched: &Sandbox) -> Running {
    let flags = format!("{EVENTFUL} --steps-between-checkpoints 7 --train-steps 100000000 --max-time 5m");
    let mut running = launched.start_training("run", &flags);
    running.wait_for_log("step-7\n");
    running
}

/// The launcher takes the run further, and mirrored mode gives the same without a break.
fn assert_resumes_exactly(launched: &Sandbox, mirrored: &Sandbox) {
    let saved = *launched.saved_steps("run").last().unwrap();
    let flags = format!("{EVENTFUL} --train-steps {}", saved + 5);
    launched.train("run", &flags).ends(0, &[&format!("from step {saved}\n")]);
    assert_eq!(launched.json("run/status.json")["state"], "finished");
    mirrored.train("unbroken", &flags).succeeds();
    mirrored.assert_same_state("run", "unbroken");
    assert_eq!(mirrored.timeless_events("run"), mirrored.timeless_events("unbroken"));
}

fn three_ranks_match_the_golden_weights(binary: &str) {
    assert_five_steps_match_on(&under_mpirun(&Sandbox::new(), "-np 3", binary), 3);
}

fn three_ranks_match_the_golden_weights_on_gpus(binary: &str) {
    assert_five_steps_match_on(&under_mpirun(&Sandbox::new().on_gpus(3), "-np 3", binary), 3);
}

fn sigusr1_to_mpirun_saves_and_stops(binary: &str) {
    let sandbox = Sandbox::new();
    let launched = under_mpirun(&sandbox, "-np 2", binary);
    let running = start_endless(&launched);
    let meets_in_file = fs::read_dir(sandbox.path("run"))
        .unwrap()
        .any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with("rendezvous-"));
    assert_eq!(meets_in_file, binary == BINARY, "only the MPI build meets through MPI");

    send("USR1", running.id());
    let (outcome, last) = (running.finish(), sandbox.events("run").len());
    outcome.ends(75, &[&format!("stopped at step {last};")]);
    assert_eq!(sandbox.saved_steps("run").last(), Some(&(last as u64)), "a stop loses no step");
    let status = sandbox.json("run/status.json");
    assert!(status["state"] == "resumable" && status["reason"] == "signal" && status["step"] == last, "{status}");
    assert_resumes_exactly(&launched, &sandbox);
}

fn a_killed_rank_ends_the_job_and_the_same_command_resumes(binary: &str) {
    for rank in 0..2 {
        let sandbox = Sandbox::new();
        let launched = under_mpirun(&sandbox, "-np 2", binary);
        let running = start_endless(&launched);
        send("KILL", process_of(&running, rank));
        let outcome = running.finish();
        // mpirun passes on the status of whichever rank it sees end first.
        assert!(matches!(outcome.status, Some(1 | 137)), "{:?}:\n{}", outcome.status, outcome.log);
        assert!(outcome.log.contains(&format!("rank {rank} ")), "{}", outcome.log);
        assert_eq!(sandbox.json("run/status.json")["state"], "resumable");
        assert_resumes_exactly(&launched, &sandbox);
    }
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn a_rank_bound_to_one_core_is_warned_of() {
    let sandbox = Sandbox::new();
    let train = |binding: &str| {
        under_mpirun(&sandbox, &format!("-np 1 --bind-to {binding}"), BINARY).train(binding, "--train-steps 1")
    };
    let is_warned = |binding| train(binding).succeeds().log.contains("pass --bind-to none to mpirun");
    // On a machine of one core, even with two hardware threads, there is no more to be had.
    let first_core = fs::read_to_string("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list").unwrap();
    let has_others = first_core != fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    assert!(is_warned("hwthread") || !has_others);
    assert!(!is_warned("none") || std::thread::available_parallelism().unwrap().get() < 2);
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn translate_says_that_ranks_without_an_output_file_share_no_work() {
    let launched = under_mpirun(&Sandbox::new(), "-np 2", BINARY);
    launched.write("input", "5 6\n");
    launched.run("translate --model golden/beam --ids --input input").ends(0, &["pass --workers"]);
}

fn ranks_share_the_translation_of_standard_input(binary: &str) {
    let sandbox = Sandbox::new();
    let command = "translate --model golden/beam --ids --json --decode-batch-size 2";
    let mut job = under_mpirun(&sandbox, "-np 3", binary).start(&format!("{command} --output output --resume"));
    job.send(sandbox.read("source"));
    assert!(!job.finish().succeeds().log.contains("all of its input"));
    assert_eq!(sandbox.read("output"), sandbox.run(&format!("{command} --input source")).output);
}
