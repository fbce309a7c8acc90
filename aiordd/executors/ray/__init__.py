"""Workers on a Ray cluster.

    driver <-socket pair-> gateway <-Ray-> worker actor <-socket pair-> worker process
                                                |                            |
                                               Ray                         files
                                                |                            |
                                    another node's store actor      this node's store actor

The gateway is a child of our driver, and is what Ray calls its driver. Such a process takes signal handlers,
opens ports, blocks while it connects and exits when the cluster's head is lost, so ours must not be one.

A worker actor reserves its resources, and keeps the same worker process as the process executor, which can
be signalled or killed. A store actor reserves nothing, and serves the blocks that its node's workers wrote,
so workers can die or be given back while their blocks live on.
"""
