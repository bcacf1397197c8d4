"""Running jobs on a Ray cluster: once for each distinct stack, on any one of the identical nodes that have it.

lanes → remote → seat → link │ executors.ray_driver │ executors.relay │ agent → LocalExecutor
in the command               │ beside it            │ in Ray's worker │ on the node
"""
