package compose

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
)

// The keys of a service that are translated. Any other is named, so one that Compose gains later is never dropped.
const serviceKeys = `name profiles extends deploy restart scale container_name links post_start pre_stop
	annotations labels label_file cap_add cap_drop cpus command entrypoint environment env_file configs secrets
	dns_opt dns_search extra_hosts group_add hostname image init ipc pid mem_limit mem_reservation network_mode networks
	platform privileged pull_policy read_only security_opt shm_size stop_grace_period stop_signal sysctls tmpfs user
	volumes working_dir build depends_on expose healthcheck ports stdin_open tty`

// harmless says why a key changes nothing that a service could notice. Such a key gets a note.
var harmless = map[string]string{
	"attach":         "up does not follow logs; use kubectl logs",
	"attachable":     "only the project's services are on a network",
	"consistency":    "it means nothing on Linux",
	"develop":        "there is no watch mode",
	"logging":        "the node keeps and rotates the log, for kubectl logs",
	"labels":         "these are not kept",
	"start_interval": "a new container is checked early anyway",
	"delay":          "restarts back off from 10 s to 5 minutes",
	"window":         "restarts back off from 10 s to 5 minutes",
}

// remedies say what to do about the commoner keys that are refused.
var remedies = map[string]string{
	"devices":        "pods cannot be given single devices; use privileged with a bind mount",
	"dns":            "pods ask cluster DNS, which forwards to the host's servers",
	"external_links": "pods cannot reach plain Docker containers by name; publish a port",
	"ipam":           "pods get their addresses from the cluster's range; use the services' names",
	"ipv4_address":   "pods have no fixed address; use the service's name",
	"runtime":        "make a RuntimeClass for it, and write the Deployment yourself",
	"ulimits":        "pods have no ulimits of their own; the limit on open files is already high",
	"volumes_from":   "name the volumes themselves",
}

// screen names each key that is set in a struct of compose-go and is not among the known ones.
func (c *converter) screen(path string, config any, known string) {
	for _, key := range setKeys(reflect.Indirect(reflect.ValueOf(config))) {
		switch {
		case slices.Contains(strings.Fields(known), key):
		case harmless[key] != "":
			c.note(path+"."+key, "has no effect: %s", harmless[key])
		default:
			c.refuse(path+"."+key, "%s", cmp.Or(remedies[key], "Wherry has nothing like it; remove it"))
		}
	}
}

func setKeys(config reflect.Value) (keys []string) {
	if !config.IsValid() {
		return nil
	}
	for field, value := range config.Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
		empty := value.IsZero() || (value.Kind() == reflect.Map || value.Kind() == reflect.Slice) && value.Len() == 0
		switch {
		case field.Anonymous:
			keys = append(keys, setKeys(value)...)
		case !empty && field.IsExported() && key != "-" && field.Name != "Extensions":
			keys = append(keys, key)
		}
	}
	return keys
}
