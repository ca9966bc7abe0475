"""Teaches schemathesis our media type, and gets its rollouts past the first checks."""

import schemathesis

schemathesis.serializer.alias("application/x-safetensors", "application/octet-stream")


@schemathesis.hook
def map_body(context, body):
    if context.operation.path == "/v1/rollouts" and isinstance(body, dict):
        # A body with many random fields nearly always has a wrong one.
        return {"prompts": ["a"], "width": 16, "height": 16} | dict(list(body.items())[-2:])
    return body
