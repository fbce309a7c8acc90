"""Workers on a Ray cluster.

     driver <-socket pair-> gateway <-Ray-> node actor <-socket pair-> worker process
                                                |
                                               Ray (blocks)
                                                |
                                            node actor <-socket pair-> worker process

The gateway is a child of our driver, and is what Ray calls its driver. Such a process takes signal handlers,
opens ports, blocks while it connects and exits when the cluster's head is lost, so ours must not be one.

Each node has one actor, which keeps the same worker processes as the process executor and serves the
block files that they write. So a worker can be signalled or killed, and its finished blocks survive.
"""
