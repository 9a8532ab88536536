package embedded

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
)

// portsFile is where a node's directory has the addresses of its last run. colony
// knows an nsqd by its host and ports, so with new ports it would count as another.
const portsFile = "ports"

func savePorts(dir string, s *server) error {
	return os.WriteFile(filepath.Join(dir, portsFile), fmt.Appendln(nil, s.tcpAddr, s.httpAddr), 0o600)
}

// lastPorts returns the ports of a node's last run if both are free, or else zeros.
func lastPorts(dir string) (tcpPort, httpPort int) {
	saved, _ := os.ReadFile(filepath.Join(dir, portsFile)) // a missing file fails to parse
	_, err := fmt.Sscanf(string(saved), loopback+":%d "+loopback+":%d", &tcpPort, &httpPort)
	if err != nil || checkPorts(tcpPort, httpPort) != nil {
		return 0, 0
	}
	return tcpPort, httpPort
}

// checkPorts finds a taken port before NSQ does: when its constructors fail to
// listen, they keep the ports and the directory lock that they already hold.
func checkPorts(ports ...int) error {
	for _, port := range ports {
		if port == 0 {
			continue
		}
		l, err := net.Listen("tcp", loopbackAddr(port))
		if err != nil {
			return fmt.Errorf("cannot use port %d: %w", port, err)
		}
		defer l.Close() // held to the end, to catch a port that is given twice
	}
	return nil
}
