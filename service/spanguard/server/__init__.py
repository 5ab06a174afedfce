"""Joins the stages into the hop. `pipeline` is the hop without sockets; `server` runs it."""
