//! The options that the HTTP server reads. Each field is a row of the table.

use std::net::SocketAddr;

use serde::Deserialize;

#[derive(Deserialize)]
pub struct ServerOptions {
    pub host: String,
    pub address: SocketAddr,
    pub api_key: Option<String>,
    pub allow_unauthenticated_control: bool,
    pub allowed_hosts: Option<Vec<String>>,
    pub served_model_name: Option<String>,
    pub architecture: Option<String>,
    pub default_num_inference_steps: Option<usize>,
    pub default_size: Option<String>,
    pub default_guidance_scale: Option<f64>,
    pub default_flow_shift: Option<f64>,
    pub default_negative_prompt: Option<String>,
    pub default_lora: Option<Vec<String>>,
    pub tool_call_parser: String,
    pub reasoning_parser: String,
    pub max_body_bytes: usize,
    pub max_reply_bytes: f64,
    pub max_prompt_bytes: usize,
    pub max_pixels: usize,
    pub max_frames: usize,
    pub max_steps: usize,
    pub max_rows: usize,
    pub max_queued_requests: usize,
    pub max_running_requests: usize,
    pub max_connections: usize,
    pub request_timeout: f64,
    pub client_timeout: f64,
    pub drain_timeout: f64,
    pub image_store_bytes: usize,
    pub video_store_bytes: usize,
    pub memory_budget_bytes: Option<f64>,
    pub enable_metrics: bool,
    pub incremental_streaming_output: bool,
    pub mem_fraction_static: f64,
    pub weight_update_timeout: f64,
}

impl ServerOptions {
    /// Whether anyone may call the server and nobody may control it. It then hides its host.
    pub fn is_public(&self) -> bool {
        self.api_key.is_none()
            && !self.address.ip().is_loopback()
            && !self.allow_unauthenticated_control
    }
}
