//! `generate --prompts`. Parquet and `datasets` are tested in `tests/python/test_folders.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rollflow::Trajectory;
use serde_json::{Value, json};

use crate::support::*;
use crate::twin::{Twin, linears};

const QUICK: &str = "--size 8x8 --steps 1 --cfg-scale 1 --max-sequence-length 1 --threads 1";
const THREE_PROMPTS: &str = "a red circle\n../a blue/square\na green triangle\n";

fn shell_with(name: &str, prompts: &str) -> Shell {
    let shell = Shell::new();
    fs::write(shell.path(name), prompts).unwrap();
    shell
}

/// Every file below `folder`, hidden ones too, by its path from there.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.extend(
                contents(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)),
            );
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn metadata(folder: &Path) -> Vec<Value> {
    let text = fs::read_to_string(folder.join("metadata.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs `generate PROMPT` with a line's prompt and seed, and compares the two files.
#[track_caller]
fn assert_made_again(shell: &Shell, line: &Value, flags: &str) {
    let name = line["file_name"].as_str().unwrap();
    let mut command = shell.command(&format!("generate --seed {} {flags} -o {name}", line["seed"]));
    succeeded(command.arg(line["prompt"].as_str().unwrap()).output().unwrap());
    let [ours, alone] = [shell.path("out").join(name), shell.path(name)].map(fs::read);
    assert!(ours.unwrap() == alone.unwrap(), "{line}");
}

struct Running(Child);

impl Running {
    fn start(shell: &Shell, line: &str) -> Self {
        Self(shell.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// Returns its peak memory in KiB, once `is_due` or once it has succeeded. `getrusage` would
    /// count the memory of the process that started it.
    fn watch(&mut self, is_due: impl Fn() -> bool) -> usize {
        let (deadline, mut peak) = (Instant::now() + Duration::from_secs(300), 0);
        while !is_due() {
            assert!(Instant::now() < deadline);
            let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()));
            let status = status.unwrap_or_default();
            let size = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
            peak = size.map_or(peak, |size| size.parse().unwrap());
            if let Some(status) = self.0.try_wait().unwrap() {
                assert!(status.success());
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        peak
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

#[test]
fn a_thousand_prompts_resume_after_a_kill_in_the_memory_of_a_hundred() {
    let prompts =
        |count| String::from_iter((0..count).map(|number| format!("a red circle {number}\n")));
    let shell = shell_with("1000.txt", &prompts(1000));
    fs::write(shell.path("100.txt"), prompts(100)).unwrap();
    let resumable = format!("generate --prompts 1000.txt {QUICK} -o broken");
    let mut first = Running::start(&shell, &resumable);
    first.watch(|| shell.path("broken/00001-0.png").exists());
    assert_fails(
        shell.command(&resumable).output().unwrap(),
        2,
        "another run is writing to broken",
    );
    first.watch(|| shell.path("broken/00500-0.png").exists());
    drop(first);
    assert!(!shell.path("broken/00999-0.png").exists());
    let modified = || fs::metadata(shell.path("broken/00500-0.png")).unwrap().modified().unwrap();
    let before = modified();
    let resumed_peak = Running::start(&shell, &resumable).watch(|| false);
    assert_eq!(modified(), before);

    let seed = &metadata(&shell.path("broken"))[0]["seed"];
    let [short_peak, long_peak] = [100, 1000].map(|count| {
        let line = format!("generate --prompts {count}.txt {QUICK} --seed {seed} -o {count}");
        Running::start(&shell, &line).watch(|| false)
    });
    let unbroken = contents(&shell.path("1000"));
    assert_eq!(unbroken.len(), 1002);
    assert!(contents(&shell.path("broken")) == unbroken);
    println!("peaks in KiB: {short_peak} for 100, {long_peak} for 1000, {resumed_peak} resumed");
    assert!(long_peak.max(resumed_peak) <= short_peak + short_peak / 10);
}

#[test]
fn each_recorded_seed_makes_its_image_again_and_is_a_rollouts() {
    let rows = "prompt,negative_prompt,seed\n../a red/circle,blur,\na blue square,,41\na green triangle,,\n";
    let shell = shell_with("p.csv", rows);
    let flags = "--size 16x8 --steps 2 --cfg-scale 3";
    let printed = shell.run(&format!("generate --prompts p.csv -n 2 --seed 5 {flags} -o out"));
    assert_eq!(printed, "out\n");
    let lines = metadata(&shell.path("out"));
    let names = Vec::from_iter(lines.iter().map(|line| line["file_name"].as_str().unwrap()));
    assert_eq!(
        names.join(" "),
        "00000-0.png 00000-1.png 00001-0.png 00001-1.png 00002-0.png 00002-1.png"
    );
    assert_eq!((&lines[0]["seed"], &lines[2]["seed"]), (&json!(5), &json!(41)));
    for line in &lines {
        let negative = line["negative_prompt"].as_str().unwrap();
        assert_made_again(&shell, line, &format!("{flags} --negative={negative}"));
    }
    shell.run(&format!("rollout --prompts p.csv -n 2 --seed 5 {flags} -o t"));
    let rollout = Trajectory::load(shell.path("t")).unwrap();
    for sample in [0, 1, 4, 5] {
        let image = image::open(shell.path("out").join(names[sample])).unwrap();
        assert!(image.as_bytes() == row(&rollout, "pixels", sample));
    }
}

#[test]
fn a_run_mends_missing_files_and_torn_lines_and_keeps_what_a_user_added() {
    let shell = shell_with("p.txt", THREE_PROMPTS);
    let line = format!("generate --prompts p.txt -n 3 {QUICK} -o out");
    shell.run(&line);
    let whole = contents(&shell.path("out"));
    let file = shell.path("out/metadata.jsonl");
    let text = fs::read_to_string(&file).unwrap();
    let first_line = text.find('\n').unwrap();
    for (length, lost, batch) in
        [(0, "00002-2", 1), (first_line, "00000-0", 2), (first_line + 9, "00001-1", 7)]
    {
        fs::write(&file, &text[..length]).unwrap();
        fs::remove_file(shell.path(&format!("out/{lost}.png"))).unwrap();
        shell.run(&format!("{line} --batch-size {batch}"));
        assert!(contents(&shell.path("out")) == whole, "{lost}");
    }
    let scored = text.replace("}\n", ",\"score\":1}\n");
    fs::write(&file, &scored).unwrap();
    shell.run(&line);
    assert_eq!(fs::read_to_string(&file).unwrap(), scored);
    fs::write(&file, &text[first_line + 1..]).unwrap();
    assert_fails(
        shell.command(&line).output().unwrap(),
        2,
        "line 1 is not that of the next sample",
    );
    assert_eq!(fs::read_to_string(&file).unwrap(), text[first_line + 1..]);
}

#[test]
fn a_folder_with_other_settings_is_refused_by_name_and_left_as_it_is() {
    let shell = shell_with("p.txt", THREE_PROMPTS);
    fs::write(shell.path("other.txt"), THREE_PROMPTS.replace("red", "pink")).unwrap();
    let twin = Twin::medium();
    let weights = twin.all_weights();
    let adapter = |size| twin.adapter("style", &linears(&weights)[..1], size);
    let flags = format!("--model {} --size 32x16 --steps 1 --lora {}", twin.folder(), adapter(1.0));
    let line = format!("generate --prompts p.txt --seed 1 {flags} -o out");
    shell.run(&line);
    let before = contents(&shell.path("out"));
    shell.run(&line.replace(" --size", "/ --size"));
    let refuses = |line: &str, expected| {
        assert_fails(shell.command(line).output().unwrap(), 2, expected);
        assert!(contents(&shell.path("out")) == before);
    };
    for (old, new, expected) in [
        ("--seed 1", "--seed 2", "(seed was 1, and is now 2)"),
        ("--steps 1", "--steps 2", "(request.steps was 1, and is now 2)"),
        ("-o out", "-o out -n 2", "request.samples_per_prompt was 1, and is now 2"),
        ("-o out", "-o out --dtype f32", "engine.dtype was unset, and is now \"f32\""),
        ("-o out", "-o out --format webp", "files.format was \"png\", and is now \"webp\""),
        (".safetensors", ".safetensors:0.5", "adapters.style.scale was 1.0, and is now 0.5"),
        ("p.txt", "other.txt", "(prompts.sha256 differs)"),
        (&flags, QUICK, "model was"),
    ] {
        refuses(&line.replace(old, new), expected);
    }
    adapter(2.0);
    refuses(&line, "(adapters.style.checksum");
    adapter(1.0);
    twin.edit_weights("transformer/diffusion_pytorch_model.safetensors", |file| {
        negate(&mut file.tensors.get_mut("proj_out.weight").unwrap().2)
    });
    refuses(&line, "(weights_sample_sha256 differs)");
}

#[test]
fn the_stored_settings_of_each_format_resume() {
    let shell = shell_with("p.txt", THREE_PROMPTS);
    let mut settings = read_json(in_repository("tests/formats/folder-1.json"));
    // Only the release that began a folder goes on with it.
    settings["engine"]["version"] = env!("CARGO_PKG_VERSION").into();
    fs::create_dir(shell.path("out")).unwrap();
    fs::write(shell.path("out/00000-0.png"), "made earlier").unwrap();
    let resume = |settings: &Value| {
        fs::write(shell.path("out/.rollflow.json"), settings.to_string()).unwrap();
        shell.command(&format!("generate --prompts p.txt {QUICK} -o out")).output().unwrap()
    };
    assert_fails(resume(&merged(settings.clone(), json!({"format": 2}))), 2, "its format is 2");
    succeeded(resume(&settings));
    assert_eq!(metadata(&shell.path("out"))[0]["seed"], 1234);
    assert_eq!(fs::read(shell.path("out/00000-0.png")).unwrap(), b"made earlier");
}

#[test]
fn bad_input_is_refused_before_the_weights_load_and_leaves_no_folder() {
    let shell = Shell::new();
    let first = "{\"prompt\": \"a\", \"seed\": 1}\n";
    for (second, flags, expected) in [
        (r#"{"id": 1}"#, "-o out", "p.jsonl: entry 2: expected a string"),
        (r#"{"prompt": "b", "seed": -1}"#, "-o out", "p.jsonl: entry 2: its seed must be"),
        (r#"{"prompt": "b", "seed": 2}"#, "-o out --seed 1", "--seed cannot apply"),
        (r#"{"prompt": "b", "negative": "c"}"#, "-o out --negative d", "--negative cannot apply"),
        (
            r#"{"prompt": "b", "image": "gone.png"}"#,
            "-o out",
            "entry 2: its image, ./gone.png, is not a file",
        ),
        (r#"{"prompt": "b", "image": "p.jsonl"}"#, "-o out", "entry 2: ./p.jsonl: it is not a PNG"),
        (r#"{"prompt": "b", "image": {"bytes": ""}}"#, "-o out", "--drop-columns"),
        ("", "-o out --drop-columns sead", "no column `sead`"),
        ("", "-o out --steps 0", "steps"),
        ("", "-o out -n 0", "-n must be at least 1"),
        ("", "-o out --layout geneval --format jpg", "GenEval reads only PNG"),
        ("", "-o out.png", "-o FOLDER"),
        ("", "-o p.jsonl", "p.jsonl is a file"),
        ("", "-o .", "is not empty: it has p.jsonl"),
    ] {
        fs::write(shell.path("p.jsonl"), format!("{first}{second}")).unwrap();
        let output =
            shell.command(&format!("generate --prompts p.jsonl {flags}")).output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stderr).contains("loading"), "{expected}");
        assert_fails(output, 2, expected);
        assert_eq!(shell.files(), ["p.jsonl"]);
    }
}

#[test]
fn geneval_gets_a_folder_for_each_prompt_with_its_row() {
    let rows = [
        json!({"tag": "counting", "include": [{"class": "cup", "count": 3}], "prompt": "three cups"}),
        json!({"tag": "position", "include": [{"position": ["above", 0]}], "prompt": "a cup above"}),
    ];
    let with_null = merged(rows[1].clone(), json!({"exclude": null}));
    let shell = shell_with("p.jsonl", &format!("{}\n{with_null}", rows[0]));
    let line = format!("generate --prompts p.jsonl -n 2 --layout geneval {QUICK} -o out");
    shell.run(&line);
    let whole = contents(&shell.path("out"));
    for (index, row) in rows.iter().enumerate() {
        let folder = shell.path(&format!("out/0000{index}"));
        assert_eq!(&read_json(folder.join("metadata.jsonl")), row);
        let names = Vec::from_iter(contents(&folder.join("samples")).into_keys());
        assert_eq!(names, ["00000.png", "00001.png"].map(PathBuf::from));
    }
    assert_eq!(metadata(&shell.path("out"))[3]["file_name"], "00001/samples/00001.png");
    fs::remove_file(shell.path("out/00000/metadata.jsonl")).unwrap();
    fs::remove_dir_all(shell.path("out/00001")).unwrap();
    shell.run(&line);
    assert!(contents(&shell.path("out")) == whole);
}

#[test]
fn rows_have_their_own_images_and_masks() {
    let shell = Shell::new();
    fs::create_dir(shell.path("set")).unwrap();
    let draw = |name: &str, width, blue| {
        let pixel =
            |x, _| image::Rgb([if x < 8 { 255 } else { 0 }; 3].map(|value: u8| value ^ blue));
        image::RgbImage::from_fn(width, 16, pixel).save(shell.path("set").join(name)).unwrap()
    };
    draw("a.png", 16, 40);
    draw("b.png", 24, 90);
    draw("m.png", 24, 0);
    fs::write(
        shell.path("set/p.csv"),
        "prompt,image,mask\na circle,a.png,\na square,b.png,m.png\na dot,,\n",
    )
    .unwrap();
    let line = "generate --prompts set/p.csv --steps 2 -o out";
    shell.run(line);
    let inputs = [" --image set/a.png", " --image set/b.png --mask set/m.png", ""];
    let lines = metadata(&shell.path("out"));
    for (index, inputs) in inputs.iter().enumerate() {
        assert_made_again(&shell, &lines[index], &format!("--steps 2{inputs}"));
    }
    assert_eq!(lines[1]["input_image"], "b.png");
    draw("b.png", 24, 91);
    assert_fails(shell.command(line).output().unwrap(), 2, "(input_images_sha256 differs)");
}

#[test]
fn videos_are_those_of_single_prompts() {
    let (shell, twin) = (shell_with("p.txt", "waves\nrain"), Twin::new("wan2.1-1.3b"));
    let flags = format!("--model {} --size 16x16 --frames 5 --steps 1 --fps 8", twin.folder());
    shell.run(&format!("generate --prompts p.txt {flags} -o out"));
    let lines = metadata(&shell.path("out"));
    assert_eq!(lines[1]["file_name"], "00001-0.mp4");
    assert_made_again(&shell, &lines[1], &flags);
}

#[test]
fn a_language_models_completions_are_in_the_metadata_and_resume() {
    let (shell, twin) = (shell_with("p.txt", THREE_PROMPTS), Twin::new("qwen3"));
    let flags = format!("--model {} --max-new-tokens 6", twin.folder());
    let line = format!("generate --prompts p.txt -n 2 --seed 1 {flags} -o out");
    shell.run(&line);
    let lines = metadata(&shell.path("out"));
    assert_eq!(lines.len(), 6);
    let alone =
        shell.run(&format!("generate a+green+triangle --seed {} {flags}", lines[5]["seed"]));
    assert_eq!(lines[5]["completion"].as_str(), alone.strip_suffix('\n'));
    assert_eq!(lines[5]["finish_reason"], "length");
    let file = shell.path("out/metadata.jsonl");
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..whole.len() * 7 / 12]).unwrap();
    shell.run(&format!("{line} --batch-size 1"));
    assert!(fs::read(&file).unwrap() == whole);
}
