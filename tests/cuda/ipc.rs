//! Weight syncs through CUDA IPC.

use base64::Engine as _;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::gpu::{Emulator, RESERVED, USED};
use crate::lifecycle::mutate;
use crate::served::TestServer;
use crate::support::*;
use crate::twin::{Twin, encode};

const NAME: &str = "transformer.proj_out.weight";

/// A trainer's allocation. The emulator's handles are the names of files.
pub struct Bucket {
    file: tempfile::NamedTempFile,
    offset: usize,
    manifest: Vec<Value>,
    bytes: usize,
}

impl Bucket {
    fn new(offset: usize, dtype: Dtype, values: &Values) -> Self {
        let bytes = encode(dtype, values.values.iter().copied());
        let tensors = [(NAME.to_owned(), (dtype, values.shape.clone(), bytes))].into();
        Self::of(offset, &Document { json: Value::Null, tensors })
    }

    pub fn of(offset: usize, document: &Document) -> Self {
        let (mut bytes, mut manifest) = (Vec::new(), Vec::new());
        for (name, (dtype, shape, values)) in &document.tensors {
            let (start, end) = (bytes.len(), bytes.len() + values.len());
            manifest.push(json!({"name": name, "shape": shape, "dtype": dtype.to_string(), "start_idx": start, "end_idx": end}));
            bytes.extend_from_slice(values);
        }
        let file = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        std::fs::write(&file, [&vec![0xff; offset], &bytes[..]].concat()).unwrap();
        Self { file, offset, manifest, bytes: bytes.len() }
    }

    pub fn fields(&self) -> Value {
        let mut handle = self.file.path().to_str().unwrap().as_bytes().to_vec();
        handle.resize(64, 0);
        let handle = base64::engine::general_purpose::STANDARD.encode(handle);
        json!({"cuda_ipc": {"handle": handle, "offset": self.offset, "bytes": self.bytes}, "manifest": self.manifest})
    }
}

struct Values {
    shape: Vec<usize>,
    values: Vec<f32>,
}

/// Writes values that f16 and bf16 both hold into the twin's own file.
fn new_weight(twin: &Twin) -> Values {
    let shape = Document::parse(&mutate(twin)).tensors[NAME].1.clone();
    let values: Vec<f32> = (0..shape.iter().product())
        .map(|index: usize| (index % 201) as f32 / 256.0 - 0.375)
        .collect();
    twin.edit_weights("transformer/diffusion_pytorch_model.safetensors", |document| {
        let (dtype, _, bytes) = document.tensors.get_mut("proj_out.weight").unwrap();
        *bytes = encode(*dtype, values.iter().copied());
    });
    Values { shape, values }
}

fn send(server: &TestServer, fields: &Value) -> String {
    String::from_utf8(server.post("/update_weights_from_tensor", fields)).unwrap()
}

fn checksum(server: &TestServer) -> String {
    let reply = server.post("/get_weights_checksum", &json!({"module_names": ["transformer"]}));
    String::from_utf8(reply).unwrap()
}

#[test]
fn a_bucket_of_any_type_and_alignment_gives_the_weights_of_a_fresh_engine() {
    let Some(_emulator) = Emulator::find() else { return };
    let (original, twin) = (Twin::medium(), Twin::medium());
    let weight = new_weight(&twin);
    let expected = checksum(&TestServer::start(&["--model", twin.folder()]));
    assert!(expected.starts_with(r#"{"transformer"#));
    for (offset, dtype) in
        [(512, Dtype::BF16), (6, Dtype::F16), (4, Dtype::F32), (3, Dtype::BF16), (2, Dtype::F32)]
    {
        let server = TestServer::start(&["--model", original.folder()]);
        assert_ne!(checksum(&server), expected);
        let reply = send(&server, &Bucket::new(offset, dtype, &weight).fields());
        assert!(reply.contains(r#""success":true"#));
        assert_eq!(checksum(&server), expected, "{dtype} at {offset}");
    }
}

#[test]
fn a_wrong_bucket_is_refused_by_name_and_changes_nothing() {
    let Some(_emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let server = TestServer::start(&["--model", twin.folder()]);
    let (before, mut weight) = (checksum(&server), new_weight(&twin));
    let bucket = Bucket::new(512, Dtype::BF16, &weight);
    let with = |name: &str, value: Value| {
        let mut fields = bucket.fields();
        fields["cuda_ipc"][name] = value;
        send(&server, &fields)
    };
    assert!(with("offset", json!(514)).contains("outside the handle's allocation"));
    assert!(with("offset", json!(513)).contains("outside the handle's allocation"));
    assert!(with("handle", json!(format!("{}==", "A".repeat(86)))).contains("open an IPC handle"));
    for (value, cause) in
        [(f32::NAN, "holds NaN or infinity"), (f32::MAX, "has values too large for bf16")]
    {
        *weight.values.last_mut().unwrap() = value;
        let reply = send(&server, &Bucket::new(0, Dtype::F32, &weight).fields());
        assert!(reply.contains(&format!("{NAME} {cause}")), "{reply}");
    }
    assert_eq!(checksum(&server), before);
}

#[test]
fn a_bucket_stays_on_the_gpu_unless_that_has_no_room() {
    let Some(emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let server = TestServer::in_this_process(twin.folder());
    let bucket = Bucket::new(0, Dtype::BF16, &new_weight(&twin));
    let expected = checksum(&TestServer::start(&["--model", twin.folder()]));
    let passes_the_host = || {
        let before = emulator.read(c"emulator_downloaded_bytes");
        assert!(send(&server, &bucket.fields()).contains(r#""success":true"#));
        emulator.read(c"emulator_downloaded_bytes") - before >= bucket.bytes
    };
    let used = emulator.read(USED);
    assert!(!passes_the_host());
    assert_eq!((checksum(&server), emulator.read(USED)), (expected.clone(), used));

    // Nor does its fingerprint take it to the host.
    let before = emulator.read(c"emulator_downloaded_bytes");
    let check =
        json!({"target_module": "transformer", "expected_fingerprints": {"proj_out.weight": ""}});
    let reply = server.post("/update_weights_from_tensor_checker", &check);
    assert!(String::from_utf8(reply).unwrap().contains("1 of 1 tensors do not match"));
    let downloaded = emulator.read(c"emulator_downloaded_bytes") - before;
    assert_eq!(downloaded, 8 * bucket.bytes.div_ceil(8192));

    // In a transaction it waits there, and an abort frees it.
    server.post("/begin_weight_update", &json!({}));
    assert!(!passes_the_host() && emulator.read(USED) > used);
    server.post("/abort_weight_update", &json!({}));
    assert_eq!(emulator.read(USED), used);

    server.post("/release_memory_occupation", &json!({}));
    // Asleep, it waits on the GPU for the wake, unless another sleep moves it out.
    assert!(!passes_the_host() && emulator.read(USED) == bucket.bytes);
    server.post("/release_memory_occupation", &json!({}));
    assert_eq!((emulator.read(RESERVED), checksum(&server)), (0, expected.clone()));
    server.post("/resume_memory_occupation", &json!({}));

    // After a sleep that discarded the weight, the staged copy takes its place.
    server.post("/release_memory_occupation", &json!({"level": 2}));
    server.post("/resume_memory_occupation", &json!({}));
    assert!(!passes_the_host());
    assert_eq!(checksum(&server), expected);

    emulator.set(c"emulator_set_memory", emulator.read(USED) + bucket.bytes * 5 / 4);
    assert!(passes_the_host());
    assert_eq!(checksum(&server), expected);
}

#[test]
fn no_pinned_memory_for_an_overwrite_changes_nothing_and_it_can_be_tried_again() {
    let Some(emulator) = Emulator::find() else { return };
    let twin = Twin::medium();
    let server = TestServer::in_this_process_with(twin.folder(), &[("sleep_to", "disk")]);
    let before = checksum(&server);
    // One weight is staged on the GPU and needs no buffer, and the other is staged on the host.
    let bucket = Bucket::new(0, Dtype::BF16, &new_weight(&twin));
    let mut on_host = Document { json: json!({}), ..twin.all_weights() };
    on_host.tensors.retain(|name, _| name == "transformer.proj_out.bias");
    on_host.tensors.values_mut().for_each(|(_, _, bytes)| negate(bytes));
    twin.edit_weights("transformer/diffusion_pytorch_model.safetensors", |document| {
        negate(&mut document.tensors.get_mut("proj_out.bias").unwrap().2);
    });
    server.post("/begin_weight_update", &json!({}));
    assert!(send(&server, &bucket.fields()).contains("staged 1"));
    server.send("POST", "/update_weights_from_tensor", &on_host.bytes());
    let post = |route| String::from_utf8(server.post(route, &json!({}))).unwrap();
    for allowed in 0..2 {
        // This empties the pool of pinned buffers, and leaves the weights where they are.
        server.post("/release_memory_occupation", &json!({"tags": ["cuda_graph"]}));
        post("/resume_memory_occupation");
        emulator.set(c"emulator_refuse_pinning_after", allowed);
        let reply = post("/end_weight_update");
        emulator.set(c"emulator_refuse_pinning_after", usize::MAX);
        assert!(reply.contains("bytes of host memory"), "{reply}");
        assert_eq!(checksum(&server), before);
        assert_eq!(server.send("GET", "/get_weight_version", b""), br#"{"weight_version":"0"}"#);
    }
    assert!(post("/end_weight_update").contains("committed 2"));
    assert_eq!(checksum(&server), checksum(&TestServer::start(&["--model", twin.folder()])));
}
