ops: [fastnorm]
features:
  fastnorm.rsqrt: {run: "fastnorm.probes:rsqrt_is_accurate"}
