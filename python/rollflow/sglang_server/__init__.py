"""`python -m rollflow.sglang_server`: a front for clients that send weights as SGLang expects."""
