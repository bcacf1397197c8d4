python: venv
sources:
  triton: {kind: index, package: triton, url: "http://127.0.0.1:44839/simple"}
  tags: {kind: feed, package: tool, url: "http://127.0.0.1:36445/releases.atom"}
features:
  shop.adds: {run: "shop:adds", priority: high, actions: [Use the added variant]}
  shop.gpu: {run: "shop:needs_a_gpu"}
  triton.old: {source: triton, symbol: triton.old}
  triton.new: {source: triton, symbol: triton.new}
ops: [shop]
