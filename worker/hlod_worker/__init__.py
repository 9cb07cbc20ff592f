"""Does the jobs. A parent process takes them from the queue, and only its children compile or run anything.

parent        startup_check, heartbeat, consumer ── attempt ── pool ── child, fork_server
fork server   preload
child         child_main ── handler ── compiling (with tuning), runner
"""
