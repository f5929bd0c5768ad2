"""What every layer needs: files, progress messages, option checks, and OpenVINO's one `Core`."""
