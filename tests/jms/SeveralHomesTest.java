import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import java.util.Map;
import java.util.TreeMap;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Session;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.ClassRule;
import org.junit.Test;

/** Wildcards whose destinations have several homes: what begins with "far" is on d, and the rest on b. */
public final class SeveralHomesTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    /** The texts from each destination, in the order that they came in. */
    private String receive(MessageConsumer consumer, int count) throws JMSException {
        Map<String, String> texts = new TreeMap<>();
        for (int taken = 0; taken < count; taken++) {
            Message message = next(consumer);
            String from = message.getJMSDestination().toString().replace(name, "N");
            texts.merge(from, text(message) + (message.getJMSRedelivered() ? "*" : ""), (all, one) -> all + " " + one);
        }
        return texts.toString();
    }

    @Test
    public void aDurableSubscriptionKeepsTheTopicsOfEveryHome() throws Exception {
        ActiveMQTopic all = new ActiveMQTopic("*." + name);
        Session session = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=2&jms.clientID=" + name);
        session.createDurableSubscriber(all, "s").close();
        Session publisher = session("a");
        send(publisher, new ActiveMQTopic("near." + name), "1 2 3");
        send(publisher, new ActiveMQTopic("far." + name), "4 5 6");

        MessageConsumer back = session.createDurableSubscriber(all, "s");
        assertEquals("{topic://far.N=4 5 6, topic://near.N=1 2 3}", receive(back, 6));
        back.close();
        send(publisher, new ActiveMQTopic("near." + name + ",far." + name), "left");
        awaitStored("topic:*." + name, 2);
        session.unsubscribe("s");
        assertEquals(0, network().stored("topic:*." + name));
    }

    @Test
    public void aWildcardReadsTheQueuesOfEveryHomeAndThoseMadeLater() throws Exception {
        Session publisher = session("a");
        send(publisher, new ActiveMQQueue("near." + name), "1");
        send(publisher, new ActiveMQQueue("far." + name + ".eu"), "2 3");
        send(publisher, new ActiveMQQueue("far.other." + name), "unmatched");
        MessageConsumer all = session("c").createConsumer(new ActiveMQQueue("*." + name + ".>"));
        assertEquals("{queue://far.N.eu=2 3, queue://near.N=1}", receive(all, 3));

        send(publisher, new ActiveMQQueue("far." + name + ".us,near." + name + ".a.b"), "4 5");
        assertEquals("{queue://far.N.us=4 5, queue://near.N.a.b=4 5}", receive(all, 4));
        awaitStored("queue:*." + name + ".>", 0);
    }

    @Test
    public void wildcardsThatOverlapBringAMessageOnce() throws Exception {
        Session session = session("c");
        send(session, new ActiveMQQueue(name + "." + name), "1");
        MessageConsumer both = session.createConsumer(new ActiveMQQueue(name + ".*,*." + name));
        expect(both, "1");
        send(session, new ActiveMQQueue(name + "." + name), "2");
        expect(both, "2");
    }

    @Test
    public void aWildcardWithPrefetchZeroTakesOnlyWhatItReceives() throws Exception {
        send(session("a"), new ActiveMQQueue("near." + name + ",far." + name), "one");
        ActiveMQQueue all = new ActiveMQQueue("*." + name);
        MessageConsumer first = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=0").createConsumer(all);
        expect(first, "one");
        expect(session("d").createConsumer(all), "one");
        assertNull(first.receiveNoWait());
    }
}
