"""Finds the coordinator and joins the job."""
