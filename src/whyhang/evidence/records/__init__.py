"""What a job has left behind: logs, Flight Recorder dumps and py-spy's output."""
