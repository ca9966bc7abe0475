//! Engines of several GPUs, whose collectives are part of their CUDA graphs.

use std::process::Command;
use std::time::{Duration, Instant};

use rollflow::Trajectory;
use serde_json::{Value, json};

use crate::gpu::Emulator;
use crate::served::TestServer;
use crate::support::*;
use crate::twin::Twin;

/// What one rank did with one communicator, from the emulator's log.
#[derive(Debug)]
struct Usage {
    rank: usize,
    plain: usize,
    in_graphs: usize,
    all_gathers: usize,
}

struct Ranks {
    server: TestServer,
    files: Shell,
}

impl Ranks {
    fn start(twin: &Twin, flags: &str, variables: &[(&str, &str)]) -> Self {
        let files = Shell::new();
        let log = files.path("nccl");
        let common = [("EMULATOR_GPUS", "4"), ("EMULATOR_NCCL_LOG", log.to_str().unwrap())];
        let model = ["--model", twin.folder(), "--dist-timeout", "60"];
        let flags: Vec<_> = model.into_iter().chain(flags.split(' ')).collect();
        Self { server: TestServer::start_with(&flags, &[&common, variables].concat()), files }
    }

    /// The error is the server's reply.
    fn rollout(&self, fields: &Value) -> Result<Trajectory, String> {
        let reply = self.server.post("/v1/rollouts", fields);
        Trajectory::from_bytes(&reply).map_err(|_| String::from_utf8_lossy(&reply).into_owned())
    }

    /// A rank's watchdog may abort its communicator after the failed request has been answered.
    fn wait_for_abort(&self, rank: &str) {
        let has_aborted = || {
            let log = std::fs::read_to_string(self.files.path("nccl")).unwrap_or_default();
            log.lines().any(|line| line.split(' ').next() == Some(rank))
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while !has_aborted() {
            assert!(Instant::now() < deadline, "rank {rank} did not abort its communicator");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// In order of rank, and then of time.
    fn stop(self) -> Vec<Usage> {
        self.server.stop();
        let parse = |line: &str| {
            let numbers: Vec<usize> = line.split(' ').map(|word| word.parse().unwrap()).collect();
            let [rank, plain, in_graphs, all_gathers] = numbers.try_into().unwrap();
            Usage { rank, plain, in_graphs, all_gathers }
        };
        let log = std::fs::read_to_string(self.files.path("nccl")).unwrap();
        let mut usages: Vec<_> = log.lines().map(parse).collect();
        usages.sort_by_key(|usage| usage.rank);
        usages
    }
}

/// Three samples are padded to four, and share a page that they then copy.
fn text(tokens: usize) -> Value {
    json!({"input_ids": [[3, 400, 4]], "samples_per_prompt": 3, "seed": 0, "max_new_tokens": tokens, "ignore_eos": true})
}

fn picture() -> Value {
    json!({
        "prompts": ["a red circle"], "width": 48, "height": 16, "steps": 3, "seed": 1, "cfg_scale": 1,
        "max_sequence_length": 8, "sde": {}, "outputs": [],
    })
}

/// The groups that the proof at start runs in graphs, for each axis that has collectives.
const PROOF_GROUPS: usize = 4;

/// The groups that it calls NCCL for: two plain ones, and two in captures.
const PROOF_CALLS: usize = 4;

fn groups_in_a_step(twin: &Twin) -> usize {
    let ranks = Ranks::start(twin, "--tp-size 2 --disable-cuda-graph", &[]);
    ranks.rollout(&text(1)).unwrap();
    ranks.stop()[0].plain
}

/// Returns the trajectory, and what rank 0 did.
fn assert_graphs_change_no_bit(twin: &Twin, flags: &str, fields: &Value) -> (Trajectory, Usage) {
    let plain = Ranks::start(twin, &format!("{flags} --disable-cuda-graph"), &[]);
    let expected = plain.rollout(fields).unwrap();
    assert!(plain.stop().iter().all(|usage| usage.in_graphs == 0));

    let ranks = Ranks::start(twin, flags, &[]);
    let ours = ranks.rollout(fields).unwrap();
    assert_same_tensors(&ours, &expected);
    let mut bytes = Vec::new();
    ours.write(&mut bytes).unwrap();
    let replayed = Document::parse(&ranks.server.send("POST", "/v1/replays", &bytes));
    assert_eq!(replayed.tensors["log_probs"], Document::of(&ours).tensors["log_probs"]);
    let mut usages = ranks.stop();
    // The emulator has checked that each of these met its peer's graph of the same capture.
    assert!(usages.iter().all(|usage| usage.in_graphs > PROOF_GROUPS), "{flags}: {usages:?}");
    (ours, usages.remove(0))
}

#[test]
fn a_language_models_collectives_are_in_its_graphs_and_give_the_bits_of_one_gpu() {
    let Some(_emulator) = Emulator::find() else { return };
    // With four ranks two share each key head, and the last two layouts have groups within groups.
    let layouts = [
        ("qwen3", "--tp-size 2"),
        ("qwen3-moe", "--tp-size 4 --ep-size 2"),
        ("qwen3", "--tp-size 2 --pp-size 2"),
    ];
    for (model, flags) in layouts {
        let twin = Twin::new(model);
        let (ours, usage) = assert_graphs_change_no_bit(&twin, flags, &text(4));
        assert_eq!(usage.all_gathers > 0, !flags.contains("pp-size"), "{flags}");
        assert_same_tensors(&ours, &twin.engine().rollout(&request(&text(4))).unwrap());
    }
}

#[test]
fn experts_trade_only_their_own_rows_in_a_long_prefill() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3-moe");
    let prompts = [0..260, 100..360].map(Vec::from_iter);
    let fields = merged(text(1), json!({"input_ids": prompts, "samples_per_prompt": 1}));
    let ranks = Ranks::start(&twin, "--tp-size 2 --ep-size 2", &[]);
    let ours = ranks.rollout(&fields).unwrap();
    ranks.stop();
    assert_same_tensors(&ours, &twin.engine().rollout(&request(&fields)).unwrap());
}

#[test]
fn a_denoisers_collectives_are_in_its_graphs() {
    let Some(_emulator) = Emulator::find() else { return };
    assert_graphs_change_no_bit(&Twin::new("sd3-medium"), "--tp-size 2", &picture());
    // Its ten tokens do not divide by three.
    let video = merged(picture(), json!({"width": 80, "frames": 5}));
    assert_graphs_change_no_bit(&Twin::new("wan2.1-1.3b"), "--sp-size 3", &video);
}

#[test]
fn a_decoding_step_is_one_command_and_one_end_from_each_rank() {
    let Some(_emulator) = Emulator::find() else { return };
    let (twin, files) = (Twin::new("qwen3"), Shell::new());
    let messages = |tokens: usize| {
        std::fs::write(files.path("request.json"), text(tokens).to_string()).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollflow"));
        command.args("rollout request.json -o t --tp-size 2 --log-level debug --model".split(' '));
        command.arg(twin.folder()).current_dir(files.path("")).env("EMULATOR_GPUS", "2");
        let log = String::from_utf8(command.output().unwrap().stderr).unwrap();
        [0, 1].map(|rank| {
            let (_, rest) = log.split_once(&format!("rank {rank} sent ")).expect(&log);
            rest.split(' ').next().unwrap().parse::<usize>().unwrap()
        })
    };
    // The first token comes with the prefill, and the second with the page copies.
    let (few, many) = (messages(1), messages(6));
    assert_eq!([many[0] - few[0], many[1] - few[1]], [2 * 5, 5]);
}

#[test]
fn a_rank_that_runs_out_of_memory_fails_one_request_and_the_gpus_join_again() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("wan2.1-1.3b");
    let video = merged(picture(), json!({"frames": 1}));
    let ranks = Ranks::start(&twin, "--sp-size 3", &[]);
    let expected = ranks.rollout(&video).unwrap();
    ranks.stop();
    // After the proof's four groups, a step has one for its inputs and five in the denoiser. These
    // are in the plain step and in the capture.
    for (rank, group) in [("0", "7"), ("1", "13")] {
        let variables = [("EMULATOR_FAULTY_RANK", rank), ("EMULATOR_FULL_AT_GROUP", group)];
        let ranks = Ranks::start(&twin, "--sp-size 3", &variables);
        let error = ranks.rollout(&video).map(drop).unwrap_err();
        assert!(error.contains(&format!("rank {rank}: ")) && error.contains("is free"), "{error}");
        // The emulator has no memory until then, and rank 0 draws noise before the GPUs join again.
        ranks.wait_for_abort(rank);
        assert_same_tensors(&ranks.rollout(&video).unwrap(), &expected);
        let usages = ranks.stop();
        assert!(usages.len() == 6 && usages[1].in_graphs > 0, "{usages:?}");
    }
}

#[test]
fn a_decoding_step_that_fails_on_one_rank_runs_again_with_the_same_bits() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let expected = twin.engine().rollout(&request(&text(5))).unwrap();
    let step = groups_in_a_step(&twin);
    // In the step that copies pages, in the capture, and just before a graph's second launch.
    for group in
        [step + 2, 2 * step + 2, 3 * step + 1].map(|group| (PROOF_CALLS + group).to_string())
    {
        let ranks = Ranks::start(&twin, "--tp-size 2", &[("EMULATOR_FULL_AT_GROUP", &group)]);
        assert_same_tensors(&ranks.rollout(&text(5)).unwrap(), &expected);
        assert_eq!(ranks.stop().len(), 4, "each rank has had two communicators");
    }
}

#[test]
fn when_one_rank_needs_the_room_of_its_graphs_all_ranks_drop_theirs() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let expected = twin.engine().rollout(&request(&text(8))).unwrap();
    let step = groups_in_a_step(&twin);
    // At the embedding of the step after the capture, so just before the graph is looked up.
    let group = (PROOF_CALLS + 3 * step + 1).to_string();
    for rank in ["0", "1"] {
        let variables = [("EMULATOR_FAULTY_RANK", rank), ("EMULATOR_TIGHT_AT_GROUP", &group)];
        let ranks = Ranks::start(&twin, "--tp-size 2", &variables);
        assert_same_tensors(&ranks.rollout(&text(8)).unwrap(), &expected);
        // Two of the seven decoding steps are first runs. The embedding and the head are in no graph.
        let in_graphs: Vec<_> = ranks.stop().iter().map(|usage| usage.in_graphs).collect();
        assert_eq!(in_graphs, [PROOF_GROUPS + 5 * (step - 2); 2]);
    }
}

#[test]
fn graphs_are_off_on_all_ranks_unless_they_are_safe_on_each() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::new("qwen3");
    let expected = twin.engine().rollout(&request(&text(4))).unwrap();
    // The first fails the proof at its first launch, and the second keeps it from being tried.
    for (variable, in_graphs) in [("EMULATOR_SPOIL_GRAPHS", 1), ("NCCL_GRAPH_REGISTER", 0)] {
        let ranks = Ranks::start(&twin, "--tp-size 2", &[(variable, "1")]);
        assert_same_tensors(&ranks.rollout(&text(4)).unwrap(), &expected);
        let of_rank_1 = ranks.stop().into_iter().filter(|usage| usage.rank == 1);
        assert_eq!(of_rank_1.map(|usage| usage.in_graphs).sum::<usize>(), in_graphs);
    }
}
