# Serves what gridsight publishes, as RTSP on port 8554 and as HLS on 8888.

# Nobody: compose.yaml adds the login, so that this file holds no password.
authInternalUsers: []

# UDP does not cross Docker's port mapping.
rtspTransports: [tcp]
rtmp: false
srt: false
webrtc: false

paths:
  all_others: {}
