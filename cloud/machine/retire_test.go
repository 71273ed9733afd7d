package machine

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/internal/cluster"
)

func TestHolds(t *testing.T) {
	volume := func(key, value, owner string) []corev1.PersistentVolume {
		v := corev1.PersistentVolume{Name: "v", Labels: map[string]string{cluster.VolumeNodeLabel: owner}}
		v.Spec.Local, v.Spec.NodeAffinity = &corev1.LocalVolumeSource{}, cluster.VolumeAffinity(value)
		v.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Key = key
		return []corev1.PersistentVolume{v}
	}
	made, joined := v1alpha1.MachineStatus{ProviderID: "a"}, v1alpha1.MachineStatus{ProviderID: "a", Joined: true}
	labelled := &corev1.Node{Name: "m", Labels: map[string]string{"db": "main"}}
	for name, tc := range map[string]struct {
		role    v1alpha1.Role
		status  v1alpha1.MachineStatus
		node    *corev1.Node
		volumes []corev1.PersistentVolume
		want    bool
	}{
		"a volume by a label that was set by hand":  {v1alpha1.RoleNode, joined, labelled, volume("db", "main", ""), true},
		"a volume by its pool":                      {v1alpha1.RoleNode, joined, nil, volume(v1alpha1.PoolLabel, "p", ""), true},
		"a volume from under another host name":     {v1alpha1.RoleNode, joined, nil, volume(corev1.LabelHostname, "old", "m"), true},
		"a volume, though no one saw it join":       {v1alpha1.RoleNode, made, nil, volume(corev1.LabelHostname, "m", ""), true},
		"a server that still waits for its address": {v1alpha1.RoleNewCluster, made, nil, nil, true},
		"not its pool's volume, if it never joined": {v1alpha1.RoleNode, made, nil, volume(v1alpha1.PoolLabel, "p", ""), false},
		"not another node's volume":                 {v1alpha1.RoleNode, joined, nil, volume(corev1.LabelHostname, "n", "n"), false},
		"nothing, if it was never made":             {v1alpha1.RoleServer, v1alpha1.MachineStatus{}, nil, volume(corev1.LabelHostname, "m", "m"), false},
	} {
		m := &v1alpha1.Machine{
			Name: "m", Labels: map[string]string{v1alpha1.PoolLabel: "p"}, Spec: v1alpha1.MachineSpec{Role: tc.role}, Status: tc.status,
		}
		if got := Holds(m, tc.node, tc.volumes); (got != "") != tc.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}
