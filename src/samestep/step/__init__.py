"""What `Run` does: each module joins the parts below it for one job."""
