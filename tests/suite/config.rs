//! Options: where they come from, and the steps that resolve them.

use std::cell::RefCell;
use std::fs;
use std::rc::Rc;

use rollflow::config::Resolver;
use serde_json::{Value, json};

use crate::support::*;

const STEPS: [&str; 9] = [
    "network",
    "model_source",
    "hardware",
    "model",
    "parallelism",
    "kernels",
    "graphs",
    "memory",
    "extras",
];

fn resolved(shell: &Shell, flags: &str) -> Value {
    serde_json::from_str(&shell.run(&format!("config --json {flags}"))).unwrap()
}

fn steps(config: &Value) -> Vec<&str> {
    config["steps"].as_array().unwrap().iter().map(|step| step["name"].as_str().unwrap()).collect()
}

#[test]
fn steps_run_once_and_in_their_order_however_they_are_replaced() {
    let (mut resolver, ran) = (Resolver::new(), Rc::new(RefCell::new(Vec::new())));
    for step in STEPS.into_iter().rev() {
        let ran = ran.clone();
        let note = move |_: &mut rollflow::config::Draft| {
            ran.borrow_mut().push(step);
            Ok(())
        };
        resolver.replace(step, note).unwrap();
    }
    assert_refused(resolver.replace("mine", |_| Ok(())), "there is no step `mine`");
    let config = resolver.resolve().unwrap();
    assert_eq!((config.get("device").unwrap(), config.get("threads")), ("auto".to_owned(), None));
    assert_eq!(*ran.borrow(), STEPS);
}

#[test]
fn no_step_reads_what_a_later_one_finds() {
    let config = resolved(&Shell::new(), "--port 0");
    assert_eq!(steps(&config), STEPS);
    let all = config["steps"].as_array().unwrap();
    for found in ["address", "architecture", "weight_bytes", "memory_budget_bytes"] {
        let first = |side: &str| {
            all.iter().position(|step| step[side].as_array().unwrap().contains(&found.into()))
        };
        assert!(first("reads").is_none_or(|reader| first("sets").unwrap() < reader), "{found}");
    }
}

#[test]
fn a_replacement_is_seen_by_later_steps_and_held_to_its_declaration() {
    let mut resolver = Resolver::new();
    resolver.replace("hardware", |draft| draft.set("device", "cuda:3", "we know better")).unwrap();
    let config: Value = serde_json::from_str(&resolver.resolve().unwrap().json()).unwrap();
    assert_eq!(config["options"]["device"]["why"], "step hardware: we know better");
    assert_eq!(config["options"]["dtype"]["value"], "bf16");

    let with_graphs = |run: fn(&mut rollflow::config::Draft) -> rollflow::Result<()>| {
        let mut resolver = Resolver::new();
        resolver.replace("graphs", run).and_then(|()| resolver.resolve())
    };
    assert_refused(with_graphs(|draft| draft.set("port", "1", "")), "may set only");
    assert_refused(with_graphs(|draft| draft.get("api_key").map(drop)), "may read only");
    assert_refused(with_graphs(|draft| draft.set("disable_cuda_graph", "7", "")), "true or false");
}

#[test]
fn each_value_says_where_it_came_from_and_the_raw_input_is_kept() {
    let shell = Shell::new();
    fs::write(shell.path("c.toml"), "port = 1\nmax_rows = 2\nmax_steps = 3\napi_key = 'hush'")
        .unwrap();
    let mut command = shell.command("config --json --config c.toml --port 5 --device auto");
    let text = succeeded(
        command.env("ROLLFLOW_PORT", "4").env("ROLLFLOW_MAX_ROWS", "6").output().unwrap(),
    );
    let options = &serde_json::from_str::<Value>(&text).unwrap()["options"];
    let expected = [
        ("port", json!(5), "flag"),
        ("max_rows", json!(6), "environment"),
        ("max_steps", json!(3), "file"),
        ("host", json!("127.0.0.1"), "default"),
        ("device", json!("cpu"), "step"),
    ];
    for (name, value, source) in expected {
        assert_eq!((&options[name]["value"], &options[name]["source"]), (&value, &json!(source)));
    }
    assert_eq!(options["port"]["given"].as_array().unwrap().len(), 3);
    assert_eq!(options["device"]["given"][0]["value"], "auto");
    assert!(!text.contains("hush") && !shell.run("config --config c.toml").contains("hush"));
}

#[test]
fn stray_and_retired_keys_warn_or_under_strict_fail() {
    let shell = Shell::new();
    for (key, advice) in [
        ("max_row", "did you mean `max_rows`"),
        ("cuda_graph_max_bs", "use `cuda_graph_max_bs_decode`"),
    ] {
        fs::write(shell.path("c.json"), json!({key: 8}).to_string()).unwrap();
        assert!(
            resolved(&shell, "--config c.json")["warnings"][0].as_str().unwrap().contains(advice)
        );
        assert_fails(
            shell.command("config --config c.json --strict-config").output().unwrap(),
            2,
            advice,
        );
    }
    let misspelt = shell.command("serve --max-row 3").output().unwrap();
    assert!(
        misspelt.status.code() == Some(2)
            && String::from_utf8_lossy(&misspelt.stderr).contains("--max-rows")
    );
}

#[test]
fn variables_follow_the_rules_of_files() {
    let shell = Shell::new();
    let with =
        |name, value| shell.command("config --strict-config").env(name, value).output().unwrap();
    assert!(succeeded(with("ROLLFLOW_MODEL_PATH", "none")).contains("from ROLLFLOW_MODEL_PATH"));
    assert!(succeeded(with("ROLLFLOW_PORT", "tcp://10.0.0.1:1")).contains("30000"));
    assert_fails(with("ROLLFLOW_APIKEY", "k"), 2, "did you mean `api_key`");
    assert_fails(with("ROLLFLOW_QUANTIZATION", "awq"), 2, "quantization");
    assert_fails(with("ROLLFLOW_CONFIG", "absent.toml"), 2, "absent.toml");
}

#[test]
fn wrong_options_are_refused_by_name_before_any_download() {
    let shell = Shell::new();
    fs::write(shell.path("q.toml"), "quantization = 'awq'").unwrap();
    fs::write(shell.path("twice.toml"), "tp = 1\nmodel = 'a'\nmodel_path = 'b'").unwrap();
    fs::write(shell.path("broken.toml"), "port = 1\nhost = ").unwrap();
    fs::write(shell.path("tls.toml"), "[ssl]\ncertfile = 'c'").unwrap();
    fs::write(shell.path("key.toml"), "api_key = false").unwrap();
    let calls = [
        ("--config tls.toml", "TLS"),
        ("--config key.toml", "api_key must be text"),
        ("--device cuda", "CUDA"),
        ("--cuda-graph-max-bs 8", "use --cuda-graph-max-bs-decode"),
        ("--speculative-algorithm EAGLE", "speculative decoding"),
        ("--disaggregation-mode=decode", "disaggregation"),
        ("--ssl-keyfile k", "TLS"),
        ("--data-parallel-size 2", "rollflow.ray.Fleet"),
        ("--port 70000", "port must be a whole number from 0 to 65535"),
        ("--api-key a+b", "api_key"),
        ("--config q.toml", "quantization"),
        ("--config twice.toml", "model is given twice"),
        ("--config broken.toml", "line 2"),
    ];
    for (flags, expected) in calls {
        assert_fails(
            shell.command(&format!("serve --model-path nobody/nothing {flags}")).output().unwrap(),
            2,
            expected,
        );
    }
}

#[test]
fn a_placeholder_model_stops_after_the_checks_that_need_none() {
    let shell = Shell::new();
    for model in ["dummy", "none"] {
        assert_eq!(steps(&resolved(&shell, &format!("--model {model}"))), STEPS[..3]);
        assert_fails(
            shell.command(&format!("config --model {model} --device cuda")).output().unwrap(),
            2,
            "CUDA",
        );
        assert_fails(
            shell.command(&format!("serve --model {model}")).output().unwrap(),
            2,
            "placeholder",
        );
    }
}

#[test]
fn stored_configurations_open_whole() {
    for name in ["config-1.toml", "config-1.json"] {
        let mut resolver = Resolver::new();
        resolver.read_file(in_repository("tests/formats").join(name)).unwrap();
        resolver.set("strict_config", "true").unwrap();
        let config = resolver.resolve().unwrap();
        let names = [
            "model",
            "dtype",
            "components",
            "disable_cuda_graph",
            "port",
            "max_body_bytes",
            "client_timeout",
        ];
        let values = ["none", "bf16", "transformer,vae", "true", "30123", "2147483648", "7.5"];
        assert_eq!(names.map(|name| config.get(name).unwrap()), values);
    }
}

#[test]
fn other_commands_read_the_same_file() {
    let shell = Shell::new();
    fs::write(shell.path("c.toml"), "kernels = 'reference'\nport = 1").unwrap();
    shell.run("rollout --prompt a --size 8 --steps 1 --config c.toml -o t");
    assert_eq!(Document::open(shell.path("t")).json["engine"]["kernels"], "reference");
}
