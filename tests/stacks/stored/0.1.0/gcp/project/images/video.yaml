apt: [ffmpeg]
pip: [torch==2.13.0]
