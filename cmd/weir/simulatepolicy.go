package main

import (
	"errors"
	"flag"
	"fmt"
	"strings"

	"github.com/weir/weir/internal/simulate/replay"
	"github.com/weir/weir/policy"
)

// definePolicyFlags defines the flags that are for policy files.
func (o *simulateOptions) definePolicyFlags(flags *flag.FlagSet) {
	flags.Func("policy", "", func(path string) error {
		if path == "" || path[0] == '-' {
			return errors.New("name a file, such as policy.json")
		}
		o.policyPaths = append(o.policyPaths, path)
		return nil
	})
	o.attributeFields = map[string]string{}
	flags.Func("attribute", "", func(text string) error {
		name, field, _ := strings.Cut(text, "=")
		switch name = replay.AttributeName(name); {
		case name == "" || field == "":
			return errors.New("write NAME=FIELD, such as tenant=remote_user, or NAME=none")
		case o.attributeFields[name] != "":
			return fmt.Errorf("%s has a field already; give it one", name)
		}
		o.attributeFields[name] = field
		return nil
	})
}

// checkPolicyFlags refuses the flags that cannot go with --policy, or without it. It fits the
// rest of o to the policy files, if there are any.
func (o *simulateOptions) checkPolicyFlags(given map[string]bool) error {
	hasRules := len(o.replay.Policies) > 0 || given["suggest"]
	switch all := len(o.policyPaths) + len(o.replay.Policies); {
	case all > maxPolicies:
		return fmt.Errorf("%d policies; compare at most %d in one run", all, maxPolicies)
	case !given["policy"] && given["attribute"]:
		return errors.New("--attribute is for a policy file; add --policy FILE, or use --key field:NAME")
	case !given["policy"]:
	case given["generate"]:
		return errors.New("--generate makes requests with no attributes for a policy file; remove it and name a log, or use --rule")
	case given["trusted-proxy"] || given["ipv6-prefix"]:
		return errors.New("a policy file says how to find a client; write trusted_proxies and ipv6_prefix in it, in place of --trusted-proxy and --ipv6-prefix")
	case given["cost-field"] && !hasRules:
		return errors.New("--cost-field is for --rule, and a policy's limits name their own cost; give its field as in --attribute tokens=bytes")
	case given["ip-field"] && o.attributeFields["ip"] != "":
		return errors.New("--ip-field and --attribute ip both name the address's field; give one")
	case !hasRules:
		o.log.CostField = "none"
	case o.log.Key == "":
		o.log.Key = "ip" // so that a rule has the key that it would have alone
	}
	return nil
}

// readPolicies reads the policy files into o.
func (o *simulateOptions) readPolicies() error {
	for _, path := range o.policyPaths {
		config, err := policy.ReadFile(path)
		var file *replay.PolicyFile
		if err == nil {
			file, err = replay.NewPolicyFile(path, config)
		}
		if err != nil {
			return fmt.Errorf("--policy %s: %s", path, strings.TrimPrefix(err.Error(), "policy: "))
		}
		o.replay.Files = append(o.replay.Files, file)
	}
	if len(o.replay.Files) == 0 {
		return nil
	}
	o.log.Files, o.log.IP, o.log.AttributeFields = o.replay.Files, o.replay.Files[0].IP, o.attributeFields
	o.replay.ShowKeys = o.log.ShowKeys
	if err := o.log.Validate(); err != nil {
		return usageError{err}
	}
	return nil
}
