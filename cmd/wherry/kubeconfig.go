package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/klog/v2"

	"wherry.dev/wherry/controlplane"
	"wherry.dev/wherry/internal/atomicfile"
	"wherry.dev/wherry/internal/datadir"
)

const (
	contextName     = "wherry"
	adminKubeconfig = "admin.kubeconfig"
)

// publishKubeconfig gives the administrator's credentials to whoever started Wherry, and keeps a copy in
// the data folder. It returns the kubectl command that uses them. The copy is for this host's own commands, and so
// does not depend on a reserved address.
func publishKubeconfig(plane *controlplane.ControlPlane, dir *datadir.Dir, reserved string, log klog.Logger) (string, error) {
	admin, err := plane.AdminConfig()
	if err != nil {
		return "", err
	}
	spare := kubeconfigFile{path: dir.Path(adminKubeconfig), uid: -1, gid: -1}
	if _, err := spare.add(admin); err != nil {
		return "", fmt.Errorf("writing %s: %w", spare.path, err)
	}
	if reserved != "" {
		admin.Host = "https://" + reserved
	}
	own, err := invokersKubeconfig()
	var current bool
	if err == nil {
		current, err = own.add(admin)
	}
	switch {
	case err != nil:
		log.Error(err, "Your kubeconfig is left as it was", "path", own.path)
		return "kubectl --kubeconfig " + spare.path, nil
	case current:
		return "kubectl", nil
	default:
		return "kubectl --context " + contextName, nil
	}
}

// A kubeconfigFile belongs to uid and gid, or to this process's user where they are -1.
type kubeconfigFile struct {
	path     string
	uid, gid int
}

// invokersKubeconfig finds the file that kubectl reads for the user who started Wherry, through sudo or not.
func invokersKubeconfig() (kubeconfigFile, error) {
	file := kubeconfigFile{uid: -1, gid: -1}
	home := os.Getenv("HOME")
	if name := os.Getenv("SUDO_USER"); name != "" && os.Geteuid() == 0 {
		invoker, err := user.Lookup(name)
		if err != nil {
			return file, err
		}
		// On Linux both are numbers.
		file.uid, _ = strconv.Atoi(invoker.Uid)
		file.gid, _ = strconv.Atoi(invoker.Gid)
		home = invoker.HomeDir
	} else if current, err := user.Current(); err == nil {
		home = cmp.Or(home, current.HomeDir)
	}
	if paths := filepath.SplitList(os.Getenv(clientcmd.RecommendedConfigPathEnvVar)); len(paths) > 0 && paths[0] != "" {
		file.path = paths[0]
	} else if home != "" {
		file.path = filepath.Join(home, clientcmd.RecommendedHomeDir, clientcmd.RecommendedFileName)
	} else {
		return file, errors.New("neither KUBECONFIG nor HOME is set")
	}
	return file, nil
}

// add writes the context, keeps all else in the file, and reports whether the context is the current one.
func (f kubeconfigFile) add(admin *rest.Config) (bool, error) {
	path := f.path
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	config, err := clientcmd.LoadFromFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		config, err = clientcmdapi.NewConfig(), f.makeFolder()
	}
	if err != nil {
		return false, err
	}
	config.Clusters[contextName] = &clientcmdapi.Cluster{Server: admin.Host, CertificateAuthorityData: admin.CAData}
	config.AuthInfos[contextName] = &clientcmdapi.AuthInfo{ClientCertificateData: admin.CertData, ClientKeyData: admin.KeyData}
	context := cmp.Or(config.Contexts[contextName], clientcmdapi.NewContext())
	context.Cluster, context.AuthInfo = contextName, contextName
	config.Contexts[contextName] = context
	config.CurrentContext = cmp.Or(config.CurrentContext, contextName)
	data, err := clientcmd.Write(*config)
	if err != nil {
		return false, err
	}
	if err := atomicfile.Write(path, data, 0o600); err != nil {
		return false, err
	}
	return config.CurrentContext == contextName, os.Lchown(path, f.uid, f.gid)
}

func (f kubeconfigFile) makeFolder() error {
	folder := filepath.Dir(f.path)
	if _, err := os.Stat(folder); err == nil {
		return nil
	}
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	return os.Lchown(folder, f.uid, f.gid)
}
