"""A worker's side of membership: joining a job, learning who is lost, and agreeing on the job's end."""
