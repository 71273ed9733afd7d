# Settings of wherry.service. Each key is a flag of wherry up or wherry join, in camel case.

#token: wherry1...        # for join, from wherry token create; needed only the first time
#nodeName: shed
#reserve: {cpu: 500m, memory: 1Gi}
