"""These tests run a real accelerator's compiler, and are collected only if `XOPS_TARGET` is set."""

import jax

jax.config.update("jax_enable_compilation_cache", False)  # A program from the cache has no PTX.
