//! The binary, run in a scratch folder.

use std::fs;

use rollflow::Trajectory;
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::Twin;

fn parsed(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[test]
fn generate_writes_each_format() {
    let shell = Shell::new();
    let pictures = ["a.png", "a.webp", "a.JPG"].map(|file| {
        assert_eq!(
            shell.run(&format!("generate a+red+circle --seed 1 --size 64x48 -o {file}")),
            format!("{file}\n")
        );
        image::open(shell.path(file)).unwrap().into_rgb8()
    });
    assert!(pictures.iter().all(|picture| picture.dimensions() == (64, 48)));
    assert!(pictures[0] == pictures[1]);
    let error: usize =
        pictures[0].iter().zip(pictures[2].iter()).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
    assert!(error < 3 * pictures[0].len());
}

#[test]
fn a_png_carries_what_makes_it_again() {
    let shell = Shell::new();
    assert_eq!(
        shell.run("generate 猫+\"red\" -n 2 --steps 3 --cfg-scale 2 -o a.png"),
        "a-0.png\na-1.png\n"
    );
    let request = &parsed(shell.run("inspect a-1.png --json"))["request"];
    assert_eq!((&request["prompts"], &request["steps"]), (&json!(["猫 \"red\""]), &json!(3)));
    let again = format!("generate 猫+\"red\" --steps 3 --cfg-scale 2 --seed {}", request["seed"]);
    let (first, second) = (shell.run(&again), shell.run(&again));
    assert_ne!(first, second, "a name that rollflow chose must not replace a file");
    assert!(
        fs::read(shell.path(first.trim())).unwrap() == fs::read(shell.path("a-1.png")).unwrap()
    );
}

#[test]
fn rollout_then_replay_then_inspect() {
    let shell = Shell::new();
    let flags =
        "-n 3 --steps 4 --sde dance --sde-steps 1,2 --shared-noise --latent-dtype bf16 --keep none";
    shell.run(&format!(
        "rollout --prompt a+red+circle --prompt a+blue+square {flags} -o t --sheet s.png"
    ));
    let (sheet, trajectory) = (
        image::open(shell.path("s.png")).unwrap().into_rgb8(),
        Trajectory::load(shell.path("t")).unwrap(),
    );
    let last =
        image::imageops::crop_imm(&sheet, 4 + 2 * 68, sheet.height() - 68, 64, 64).to_image();
    assert!(last.as_raw() == row(&trajectory, "pixels", 5));

    let summary =
        parsed(shell.run("replay t --json --max-drift 0 --threads 1 -o r --outputs means"));
    assert_eq!(summary["drift"], json!({"mean": 0.0, "max": 0.0, "per_step": [0.0, 0.0]}));
    let replayed = Document::open(shell.path("r"));
    assert_eq!(replayed.array("log_probs").as_ref(), trajectory.tensor("log_probs"));
    assert_eq!(replayed.tensors["means"].1, [6, 2, 4, 16, 16]);
    assert_fails(
        shell.command("replay t --dtype bf16 --max-drift 0 --plot moved.png").output().unwrap(),
        1,
        "the largest drift",
    );
    shell.run("replay t --plot exact.webp");
    let [moved, exact] = ["moved.png", "exact.webp"].map(|file| {
        let chart = image::open(shell.path(file)).unwrap().into_rgb8();
        chart.pixels().filter(|pixel| pixel[2].saturating_sub(pixel[0]) > 100).count()
    });
    assert!(exact > 0 && moved > 50 * exact, "bars of {moved} and {exact} pixels");

    assert!(shell.run("inspect t").contains("bf16 [6,4,4,16,16]"));
    assert_eq!(parsed(shell.run("inspect demo --json"))["defaults"]["width"], 64);
}

#[test]
fn requests_come_as_people_save_them() {
    let shell = Shell::new();
    let fields = json!({"prompts": ["a red circle", "carré"], "steps": 2, "seed": 3});
    let text = format!("\u{feff}{fields:#}\n\n").replace('\n', "\r\n");
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    fs::write(shell.path("plain.json"), fields.to_string()).unwrap();
    fs::write(shell.path("marked.json"), &text).unwrap();
    fs::write(shell.path("wide.json"), utf16(&text)).unwrap();
    fs::write(
        shell.path("message.safetensors"),
        Document { json: fields, tensors: Default::default() }.bytes(),
    )
    .unwrap();
    fs::write(
        shell.path("wide.csv"),
        utf16("\u{feff}id;prompt\r\n1;a red circle\r\n\r\n2;carré\r\n"),
    )
    .unwrap();

    shell.run("rollout plain.json -o expected");
    let expected = Trajectory::load(shell.path("expected")).unwrap();
    let calls = [
        ("marked.json", "plain.json"),
        ("wide.json", "plain.json"),
        ("message.safetensors", "plain.json"),
        ("-", "plain.json"),
        ("- --request-format safetensors", "message.safetensors"),
        ("--prompts wide.csv --steps 2 --seed 3", "plain.json"),
        ("--prompts - --prompts-format csv --steps 2 --seed 3", "wide.csv"),
    ];
    for (input, piped) in calls {
        let stdin = fs::File::open(shell.path(piped)).unwrap();
        succeeded(shell.command(&format!("rollout {input} -o t")).stdin(stdin).output().unwrap());
        assert_same_tensors(&Trajectory::load(shell.path("t")).unwrap(), &expected);
    }
    for records in ["wide.csv", "plain.json"] {
        let stdin = fs::File::open(shell.path(records)).unwrap();
        let output = shell.command("rollout --prompts - -o t").stdin(stdin).output().unwrap();
        assert_fails(output, 2, "--prompts-format");
    }
}

#[test]
fn a_command_loads_only_what_it_needs() {
    let (shell, twin) = (Shell::new(), Twin::medium());
    let rollout = format!(
        "rollout --prompt cats --size 16x16 --steps 2 --sde flow --model {}",
        twin.folder()
    );
    fs::remove_file(twin.path("vae/diffusion_pytorch_model.safetensors")).unwrap();
    shell.run(&format!("{rollout} --outputs conditions -o stored"));
    shell.run(&format!("{rollout} --outputs none -o bare"));
    shell.run("replay bare --max-drift 0");
    for folder in [
        "text_encoder",
        "text_encoder_2",
        "text_encoder_3",
        "tokenizer",
        "tokenizer_2",
        "tokenizer_3",
    ] {
        fs::remove_dir_all(twin.path(folder)).unwrap();
    }
    shell.run("replay stored --max-drift 0");
    assert_fails(shell.command("replay bare").output().unwrap(), 2, "text_encoder/config.json");
}

#[test]
fn replay_never_takes_a_missing_folder_for_a_hub_id() {
    let (shell, twin) = (Shell::new(), Twin::medium());
    fs::create_dir(shell.path("runs")).unwrap();
    std::os::unix::fs::symlink(twin.folder(), shell.path("runs/best")).unwrap();
    shell.run("rollout --prompt cats --size 16 --steps 2 --sde flow --model runs/best -o t");
    let elsewhere = shell.command("replay ../t").current_dir(shell.path("runs")).output().unwrap();
    assert_fails(elsewhere, 2, "model, runs/best, is not here");
}

#[test]
fn bad_input_gets_one_line_and_no_file() {
    let shell = Shell::new();
    fs::write(shell.path("bad.json"), "{\"prompts\": [\"a\"],\n\"sigmas\": [0.5, 1, 0]}").unwrap();
    fs::write(shell.path("odd.json"), "{\"new\\nline\\u001b\": 1}").unwrap();
    let calls = [
        ("generate a --steps 0", "steps"),
        ("generate a --size 60x61", "the nearest size is 64x64"),
        ("generate a --cfg-scale nan", "cfg_scale"),
        ("generate a -o a.avi", ".png"),
        ("generate a --fps 8", "--fps"),
        ("generate a -o a.mp4 --fps 0", "fps must be from 1"),
        ("generate a --image bad.json", "not a PNG"),
        ("calibrate -o c.json --thresholds 0", "--thresholds"),
        ("generate a -o missing/a.png", "missing/a.png"),
        ("generate a --model nowhere", "not a folder"),
        ("generate a --device cuda", "CUDA"),
        ("generate a --threads 0", "threads"),
        ("generate a --revision main", "hub ids"),
        ("generate a -n 1000000 --size 256x256", "memory"),
        ("rollout bad.json -o t", "sigmas must fall"),
        ("rollout odd.json -o t", "new\\nline\\u{1b}"),
        ("rollout bad.json -o bad.json", "named twice"),
        ("rollout --prompt a -o t.png", "--sheet"),
        ("rollout --prompt a -o -", "/dev/stdout"),
        ("inspect runs/absent.safetensors", "cannot read"),
        ("rollout absent.json -o t", "absent.json"),
        ("rollout --prompt a -o t --outputs none --sheet s.png", "--sheet"),
        ("replay bad.json", "not a tensor message"),
        ("replay bad.json --plot drift.svg", ".png"),
        ("replay bad.json --plot a.png -o a.png", "named twice"),
        ("inspect absent", "absent"),
        ("rollout --prompts train.arrow -o t", "Arrow"),
    ];
    for (line, expected) in calls {
        assert_fails(shell.command(line).output().unwrap(), 2, expected);
        assert_eq!(shell.files(), ["bad.json", "odd.json"], "{line}");
    }
}

#[test]
fn check_passes_on_the_cpu_and_says_what_it_ran() {
    let shell = Shell::new();
    let results: serde_json::Value = serde_json::from_str(&shell.run("check --json")).unwrap();
    let checks = results["checks"].as_array().unwrap();
    assert_eq!((&results["device"], &results["passed"]), (&"cpu".into(), &true.into()));
    assert!(checks.iter().all(|row| row["verdict"] == "pass"), "{results}");
    for subject in
        ["kernels", "demo", "random ragged", "random wide", "random Klein", "random TI2V"]
    {
        assert!(checks.iter().filter(|row| row["subject"] == subject).count() >= 3, "{subject}");
    }
}

#[test]
fn check_exits_with_1_on_a_model_that_misses() {
    let twin = crate::twin::Twin::medium();
    twin.edit_json("vae/config.json", "scaling_factor", 1e-38.into());
    let output =
        Shell::new().command(&format!("check --model {}", twin.folder())).output().unwrap();
    let table = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(table.lines().any(|row| row.starts_with("MISS") && row.contains("NaN")), "{table}");
    assert_fails(output, 1, "checks missed");
}
