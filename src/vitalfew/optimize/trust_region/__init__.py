"""The default optimizer: one trust-region iteration, with a step policy and a radius policy per goal kind."""
