"""A diffusion rollout backend for verl-omni. Importing `plugin` registers it."""
